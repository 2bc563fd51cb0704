"""Assembles a Hopper kernel's PTX again, for main loops in which every issue slot counts.

From ptxas 12.9 every second instruction in a run of `FFMA`s yields to the other warps. Before, a consumer that promotes
its sums keeps the next one from issuing its `wgmma`s. Triton 3.6 has 12.9, but uses it for Blackwell alone.

Told the exact number of threads, ptxas may take the roles for divergent, and keep their scalars in vector registers.
"""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

from packaging.version import Version
from triton import knobs
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import PTXASError


def reassemble(binary: Any) -> None:
    """Before its first launch. The result is kept beside the build in Triton's cache."""
    tools = get_ptxas(90), knobs.nvidia.ptxas_blackwell
    ptxas = tools[Version(tools[0].version) < Version("12.9")]
    cache, name = get_cache_manager(binary.hash), f"{binary.name}.ptxas-{ptxas.version}"
    if (path := cache.get_file(name)) is None:
        with tempfile.TemporaryDirectory() as folder:
            source, cubin = Path(folder, "source.ptx"), Path(folder, "cubin")
            source.write_text(binary.asm["ptx"].replace(".reqntid", ".maxntid"))
            command = [ptxas.path, "-lineinfo", "--gpu-name=sm_90a", source, "-o", cubin]
            if (ended := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
                raise PTXASError(f"{ptxas.version} failed on {binary.name}: {ended.stderr}")
            path = cache.put(cubin.read_bytes(), name)
    binary.metadata_group[f"{binary.name}.cubin"] = path
    binary.kernel = binary.asm["cubin"] = Path(path).read_bytes()
