"""Loading users' epilogues, and what their code changes."""

import itertools
import shlex
import sys

import pytest

from warptune import InvalidInput
from warptune.kernels.core.epilogue import REGISTERED
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.kernels.matmul import Matmul
from warptune.tuner.compile import dry_run
from warptune.tuner.measure.diagnosis import failed_trial
from warptune.tuner.process.child import Failure

SOURCE = """
import triton
from warptune.kernels import Epilogue, StoringEpilogue

@triton.jit
def helper(values):
    return values * 2

@triton.jit
def doubled(values, rows, columns, inside, extras):
    return helper(values)

class Mine(Epilogue):
    name = "mine"
    function = doubled
    def reference(self, problem, values): return 2 * values
"""


@pytest.fixture
def written(tmp_path):
    """Writes a variant of the source to a new file. What the test registers is gone afterwards."""
    before, numbers = dict(REGISTERED), itertools.count()

    def write(old="", new=""):
        assert old in SOURCE
        path = tmp_path / f"my epilogue {next(numbers)}.py"
        path.write_text(SOURCE.replace(old, new))
        return path

    yield write
    REGISTERED.clear()
    REGISTERED.update(before)


def space_with(epilogue):
    kernel = Matmul()
    problem = parse_problem(kernel, {"m": 16, "n": 64, "k": 64, "epilogue": epilogue})
    return Space(kernel, problem, nominal_device("sm_90"))


def digest(epilogue):
    space = space_with(epilogue)
    return fingerprint(space.kernel, space.problem, space.default())


def load_in_place_of_mine(path):
    REGISTERED.pop("mine", None)
    return Registry([str(path)])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"mine"', '"gelu"', "name 'gelu' is taken by Gelu"),
        ('"mine"', '"GELU"', "name 'GELU' is taken by Gelu"),
        ('"mine"', '"None"', "means no epilogue"),
        ('"mine"', '"a,b"', "Mine.name must be up to 100 letters"),
        ('"mine"', "3", "Mine.name must be up to 100 letters"),
        ("function = doubled", "function = print", "must be a @triton.jit function"),
        ("inside, extras", "inside", r"must take \(values, rows, columns, inside, extras\)"),
        ("(Epilogue)", "(StoringEpilogue)", r"must take \(values, rows, columns, inside, out, extras\)"),
        ("def reference", "def other", "Mine lacks reference"),
    ],
)
def test_a_faulty_epilogue_is_refused(written, old, new, message):
    before = dict(REGISTERED)
    with pytest.raises(InvalidInput, match=message):
        Registry([str(written(old, new))])
    assert before == REGISTERED


def test_a_file_may_be_loaded_again_but_another_cannot_take_its_name(written):
    path = str(written())
    Registry([path, path])
    del sys.modules[type(REGISTERED["mine"]).__module__]
    Registry([path])
    with pytest.raises(InvalidInput, match="name 'mine' is taken by Mine"):
        Registry([str(written())])
    assert "mine" in REGISTERED


def test_a_failed_import_leaves_no_epilogue_behind(written):
    with pytest.raises(InvalidInput, match="ZeroDivisionError"):
        Registry([str(written("return 2 * values\n", "return 2 * values\n1 / 0\n"))])
    with pytest.raises(InvalidInput, match="epilogue is 'mine'"):
        space_with("mine")
    Registry([str(written())])
    assert space_with("mine").problem.fused is REGISTERED["mine"]


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("values * 2", "values * 3", True),
        ("helper(values)\n", "-helper(values)\n", True),
        ("function = doubled", "function, gated = doubled, True", True),
        ("values * 2", "values*2  # twice", False),
        ("2 * values", "values + values", True),
    ],
)
def test_the_fingerprint_covers_the_epilogue_and_only_for_its_own_problems(written, old, new, stale):
    others = digest("none"), digest("gelu")
    load_in_place_of_mine(written())
    original = digest("mine")
    load_in_place_of_mine(written(old, new))
    assert (digest("mine") != original) is stale
    assert (digest("none"), digest("gelu")) == others


def test_an_epilogue_need_not_be_hashable(written):
    load_in_place_of_mine(written("class Mine", "import dataclasses\n@dataclasses.dataclass\nclass Mine"))
    assert space_with("mine").default()["implementation"] == "hopper"


def test_an_edit_after_loading_does_not_change_the_fingerprint(written):
    load_in_place_of_mine(written())
    original = digest("mine")
    load_in_place_of_mine(path := written())
    path.write_text(SOURCE.replace("values * 2", "values * 300"))
    assert digest("mine") == original


@pytest.mark.compiles
def test_an_edited_epilogue_is_not_served_from_the_compile_cache(written):
    builds = []
    for factor in ("2", "3"):
        load_in_place_of_mine(written("values * 2", f"values * {factor}"))
        space = space_with("mine")
        builds += dry_run(space.kernel, space.problem, space.default(), space.device)
    assert builds[0].asm["cubin"] != builds[1].asm["cubin"]
    assert "3.000000e+00" in builds[1].asm["ttgir"]


@pytest.mark.parametrize(("epilogue", "needed"), [("mine", True), ("gelu", False)])
def test_a_failed_trials_command_loads_its_epilogue(written, epilogue, needed):
    registry, space = Registry([path := str(written())]), space_with(epilogue)
    words = shlex.split(failed_trial(registry, space, space.default(), Failure("wrong", "it is"), 0).command)
    assert (words[-2:] == ["--kernels", path]) is needed
