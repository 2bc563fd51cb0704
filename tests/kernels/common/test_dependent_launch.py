"""What the matmuls do while the kernel before them may still run, read from their PTX."""

import re

import pytest

from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.tuner.compile import dry_run

pytestmark = pytest.mark.compiles
FUSED = {"epilogue": "swiglu", "bias": True, "scale": True, "residual": True}
SPLIT = {"implementation": "hopper", "swap": True, "block_m": 16, "block_n": 64, "consumers": 1, "split_k": 2}
CASES = {
    "hopper": ("matmul", FUSED, SPLIT | {"multicast": "a", "producers": 2}),
    "gemv": ("matmul", FUSED | {"m": 1}, {"implementation": "gemv"}),
    "experts": ("grouped_matmul", {"experts": 4, "format": "fp8_block"}, SPLIT),
}
_MEMORY = re.compile(r"\b(?:ld|st|atom|red|cp)\.[\w.:]*global")


def accesses_before_the_wait(ptx):
    """The loads and stores of device memory that some path reaches without `griddepcontrol.wait`."""
    code = re.sub(r"//.*|^\s*\.loc\s.*", "", ptx.partition(".section")[0], flags=re.MULTILINE)
    statements = [each.strip() for each in re.split(r";|(?<=:)\s", code[code.index(".entry") :])]
    labels = {each.split()[-1][:-1]: place for place, each in enumerate(statements) if each.endswith(":")}
    found, seen, starts = [], set(), [0]
    while starts:
        for place in range(starts.pop(), len(statements)):
            if place in seen or "griddepcontrol.wait" in (statement := statements[place]):
                break
            seen.add(place)
            found += _MEMORY.findall(statement)
            # Labels of inline PTX are passed over: it never jumps out of its own block.
            if jump := re.search(r"\b(bra|brx)\b.*(\$L\w+|JTI\w+)", statement):
                target = labels[jump[2]]
                table = re.findall(r"\$L\w+", statements[target + 1])
                starts += [labels[each] for each in table] if jump[1] == "brx" else [target]
            if (jump and "@" not in statement) or statement == "ret":
                break
    return found


@pytest.mark.parametrize("case", CASES)
def test_no_role_touches_device_memory_before_it_has_waited(case):
    name, fields, changes = CASES[case]
    kernel = Registry().get(name)
    space = Space(kernel, parse_problem(kernel, {"m": 32, "n": 1024, "k": 1024} | fields), nominal_device("sm_90"))
    [binary] = dry_run(kernel, space.problem, space.complete(changes), space.device)
    ptx = binary.asm["ptx"]
    assert binary.metadata.launch_pdl
    assert accesses_before_the_wait(ptx) == []
    assert len(accesses_before_the_wait(ptx.replace("griddepcontrol.wait", ""))) == len(_MEMORY.findall(ptx)) > 0
