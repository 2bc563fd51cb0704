"""What a compiled kernel takes, read from the binary."""

import re
import subprocess
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import triton

from warptune.kernels.targets import TENSOR_MEMORY_COLUMNS, Target
from warptune.records import Resources
from warptune.tuner.children import Failure

_MOST_THREADS = 1024


def check_limits(binary: Any, target: Target) -> None:
    """Triton compiles past these limits, and objects only when it loads the binary."""
    metadata = binary.metadata
    for what, needed, limit in (
        ("bytes of shared memory", metadata.shared, target.shared_bytes),
        ("columns of tensor memory", getattr(metadata, "tmem_size", None) or 0, TENSOR_MEMORY_COLUMNS),
        ("threads", metadata.num_warps * target.warp_size, _MOST_THREADS),
    ):
        if needed > limit:
            raise Failure("out_of_resources", f"{binary.name} needs {needed:,} {what}, and {target.name} has {limit:,}")


def resources_of(binaries: Sequence[Any]) -> Resources | None:
    if not binaries:
        return None
    registers, spills = zip(*map(_registers_and_spills, binaries), strict=True)
    return Resources(
        shared_bytes=max(binary.metadata.shared for binary in binaries),
        registers=None if None in registers else max(registers),
        spills=None if None in spills else max(spills),
    )


def assembly_of(binary: Any) -> str:
    return str(binary.asm["ptx" if "ptx" in binary.asm else "amdgcn"])


@lru_cache(maxsize=4096)
def _registers_and_spills(binary: Any) -> tuple[int | None, int | None]:
    if "amdgcn" in binary.asm:
        report, patterns = binary.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    else:
        cubin = next(path for name, path in binary.metadata_group.items() if name.endswith(".cubin"))
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        patterns = (r"REG:(\d+)", r"STACK:(\d+)")
    registers, spills = (int(found[1]) if (found := re.search(pattern, report)) else None for pattern in patterns)
    return registers, spills
