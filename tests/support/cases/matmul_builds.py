"""matmul compiled for a target, with no GPU."""

import functools
import subprocess
import tempfile
from pathlib import Path

import triton
from support.cases.matmul_gpu import registry
from triton.backends.nvidia.compiler import get_ptxas

from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.tuner.compile import dry_run, resources_of

# Each Triton brings its own register allocator, so spills are ruled out only for the one that the figures come from.
PINNED = f"triton=={triton.__version__}" in (Path(__file__).parents[3] / "constraints.txt").read_text().split()
LARGE = {"m": 4096, "n": 4096, "k": 4096}


@functools.cache
def matmul():
    return registry().get("matmul")


def space_of(target, **fields):
    return Space(matmul(), parse_problem(matmul(), LARGE | fields), nominal_device(target))


def built(space, config):
    [binary] = dry_run(space.kernel, space.problem, space.complete(config), space.device)
    return binary


def serialises_products(binary):
    """ptxas then waits for each wgmma before it starts the next, and says so only in its report."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(binary.asm["ptx"])
        command = [get_ptxas(90).path, "--verbose", "--gpu-name=sm_90a", "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return "instructions are serialized" in report


def check_occupancy(binary, tile, may_spill=False):
    """As many programs fit in an SM as `tile` expects, and a config's own stages fit in what is built."""
    resources, programs = resources_of([binary]), tile.programs_per_sm
    assert tile.config["num_stages"] * tile.stage_bytes < resources.shared_bytes, tile
    assert programs * (resources.shared_bytes + 1024) <= 228 * 1024, tile
    assert programs * resources.registers * binary.metadata.num_warps * 32 <= 65536, tile
    if PINNED and not may_spill:
        assert resources.spills == 0, tile
        assert not serialises_products(binary), tile


def drawn(space, part, chance):
    """A random config that a search could try."""
    configs = ({name: chance.choice(values) for name, values in part.items()} for _ in range(200_000))
    return next(config for config in configs if not space.rejects_member(config) and not space.skips(config))
