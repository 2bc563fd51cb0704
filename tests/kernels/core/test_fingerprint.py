"""What changes a fingerprint, and what does not."""

import importlib
import itertools
import linecache
import os
import subprocess
import sys
from pathlib import Path

import pytest

from warptune.kernels.core import modules
from warptune.kernels.core.describe import sample_problem
from warptune.kernels.core.fingerprint import code_digest, fingerprint, reached_modules
from warptune.kernels.core.registry import Registry

FILES = {
    "fp_kernel.py": '''
import functools, importlib, json, os, sys, time
import pydantic, triton
import triton.language as tl
import fp_neighbour as neighbour
from fp_starred import *
from fp_package.inner import offset
from warptune.kernels import Kernel

FACTOR = tl.constexpr(2)
TILES = {"wide": 128}
TILES["narrow"] = 16
WARPS = [4]
WARPS.append(8)
LOG, CACHE, LAUNCHES = [], {}, 0
HERE, PYTHON, STARTED, NAMES = os.path.dirname(__file__), sys.executable, time.time(), {"a", "b", "c"}
with open(os.path.join(HERE, "fp_data.json")) as file:
    GAIN = json.load(file)["gain"]
SHIFT = int(os.environ.get("FP_SHIFT", 0))
dynamic = importlib.import_module("fp_dynamic")

@triton.jit
def scaled(x):
    return x * FACTOR

@triton.jit
def _body(x, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.store(x, scaled(tl.load(x)))

body = triton.heuristics({"EVEN": lambda a: a["BLOCK"] % 2 == 0})(_body)

def programs(n, by=3):
    return neighbour.clamp(n // by) + TABLE["small"]

def adder(amount):
    return lambda n: n + amount

halved, more, alias = functools.partial(programs, by=2), adder(5), neighbour.clamp

class Shape(pydantic.BaseModel):
    n: int

    @property
    def is_flipped(self):
        return self.n > 100

    def tiles(self, block):
        return triton.cdiv(self.n, block)

class Base(Kernel):
    Problem = Shape

    def space(self, problem, device):
        return {"block": [16, 32]}

    def inputs(self, problem, device):
        return ()

    def output(self, problem, device):
        return None

    def reference(self, problem, x):
        return x.double()

    def launch(self, problem, config, out, x):
        self.base_ran = "base"

class Example(Base):
    name = "example"
    stages = 5

    def __init__(self):
        self.width = 16

    def rejects(self, problem, config, device):
        return "too wide" if config["block"] > 64 else None

    def launch(self, problem, config, out, x):
        """Starts it."""
        global LAUNCHES
        import fp_late
        LAUNCHES += 1
        LOG.append(f"{problem.n:>{self.width}} at {LAUNCHES!r:>4} {HERE} {PYTHON} {STARTED} {NAMES}")
        CACHE[problem.n] = lambda: programs(problem.n)
        super().launch(problem, config, out, x)
        if out is not None:
            grid = more(problem.tiles(8)), halved(alias(offset())), getattr(neighbour, "hidden")() + GAIN + SHIFT
            body[grid](x, TILES["wide"], num_warps=WARPS[0], num_stages=self.stages + dynamic.EXTRA + fp_late.LATE)
''',
    "fp_neighbour.py": """
LIMIT = 7

def clamp(value):
    return min(value, LIMIT)

def hidden():
    return 11
""",
    "fp_starred.py": 'TABLE = {"small": 1}\nimport fp_filler\nfp_filler.fill(TABLE)',
    "fp_filler.py": "def fill(table):\n    table.update(large=9)",
    "fp_package/__init__.py": "BASE = 40",
    "fp_package/inner.py": "from . import BASE\n\ndef offset():\n    return BASE + 2",
    "fp_dynamic.py": "EXTRA = 12",
    "fp_late.py": "LATE = 13",
    "fp_data.json": '{"gain": 14}',
    "fp_unrelated.py": "UNUSED = 1",
    "fp_factory.py": """
from fp_kernel import Example as _Example

def make(title, scale):
    class Made(_Example):
        name = title
    Made.scale = scale
    return Made
""",
    "fp_made.py": 'import fp_factory\nMade = fp_factory.make("made", 21)',
}
COPIES = itertools.count()


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Each copy has a folder of its own, and the modules of the one before are forgotten."""
    path = list(sys.path)

    def forget():
        monkeypatch.setattr(sys, "path", list(path))
        for name in [name for name in sys.modules if name.startswith("fp_")]:
            del sys.modules[name]

    def written(old="", new=""):
        assert not old or "".join(FILES.values()).count(old) == 1
        forget()
        (folder := tmp_path / str(next(COPIES))).joinpath("fp_package").mkdir(parents=True)
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(old, new))
        return folder

    yield written
    forget()


@pytest.fixture
def load(write):
    return lambda old="", new="": Registry([str(write(old, new) / "fp_kernel.py")]).get("example")


def digest(kernel):
    return fingerprint(kernel, kernel.Problem(n=8), {})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        global LAUNCHES\n", "# a comment at the margin\n\n        global LAUNCHES  # and another\n"),
        ('TILES["wide"], num', "\n  (TILES['wide']),\nnum"),
        ("Starts it.", "Other words."),
        ("def programs(n, by=3):", 'def programs(n, by=3):\n    """Now documented."""'),
        ("[16, 32]", "[16, 32, 64]"),
        ("> 64", "> 16"),
        ("UNUSED = 1", "UNUSED = 2"),
    ],
)
def test_what_does_not_run_does_not_change_it(load, old, new):
    assert digest(load(old, new)) == digest(load())


EDITS = {
    "the launcher": ("out is not None", "out is None"),
    "a jitted helper": ("x * FACTOR", "x + FACTOR"),
    "a constexpr": ("constexpr(2)", "constexpr(3)"),
    "an annotation": ("BLOCK: tl.constexpr", "BLOCK: tl.int64"),
    "a heuristic applied by assignment": ("% 2 == 0", "% 2 == 1"),
    "a helper": ("n // by", "n % by"),
    "a default argument": ("by=3", "by=4"),
    "a partial": ("by=2", "by=4"),
    "a closure": ("adder(5)", "adder(6)"),
    "an alias": ("adder(5), neighbour.clamp", "adder(5), neighbour.hidden"),
    "a neighbour's function": ("min(value", "max(value"),
    "a neighbour's constant": ("LIMIT = 7", "LIMIT = 8"),
    "getattr": ("return 11", "return 12"),
    "a star import": ('"small": 1', '"small": 2'),
    "a dict": ('"wide": 128', '"wide": 256'),
    "a dict filled at import": ('["narrow"] = 16', '["narrow"] = 32'),
    "a list filled at import": ("append(8)", "append(2)"),
    "a dict filled by another module": ("large=9", "large=8"),
    "a package": ("BASE = 40", "BASE = 41"),
    "a module of a package": ("BASE + 2", "BASE - 2"),
    "importlib": ("EXTRA = 12", "EXTRA = 11"),
    "an import inside a function": ("LATE = 13", "LATE = 12"),
    "a data file": ("14}", "15}"),
    "a class attribute": ("stages = 5", "stages = 6"),
    "an instance attribute": ("width = 16", "width = 32"),
    "a base class": ('"base"', '"changed"'),
    "a method of the problem": ("triton.cdiv(self.n, block)", "self.n // block"),
    "a property of the problem": ("self.n > 100", "self.n <= 100"),
    "the reference": ("x.double()", "x.float()"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_it(load, edit):
    assert digest(load(*EDITS[edit])) != digest(load())


def test_a_setting_from_the_environment_changes_it(load, monkeypatch):
    before = digest(load())
    monkeypatch.setenv("FP_SHIFT", "1")
    assert digest(load()) != before


WITH_SETTING = """
import dataclasses, importlib, math, os, pathlib, runpy, types
import numpy, pydantic, torch
from warptune.kernels import Kernel
HERE = pathlib.Path(__file__).parent
{}
class Set(Kernel):
    name = "set"
    class Problem(pydantic.BaseModel):
        n: int
    def space(self, problem, device): return dict(block=[16])
    def inputs(self, problem, device): return ()
    def output(self, problem, device): return None
    def reference(self, problem, x): return x
    {}
    def launch(self, problem, config, out, x):
        out.copy_(x * {})
"""


@pytest.mark.parametrize(
    "parts",
    [
        ("", "gain = int(os.environ['FP_GAIN'])", "self.gain"),
        ("", "def __init__(self): self.gain = int(os.getenv('FP_GAIN'))", "self.gain"),
        ("def gain(value=int(os.environ['FP_GAIN'])): return value", "", "gain()"),
        ("OPTIONS = types.SimpleNamespace(gain=int(os.environ['FP_GAIN']))", "", "OPTIONS.gain"),
        ("gain = math.sin if os.environ['FP_GAIN'] == '2' else math.cos", "", "gain(1)"),
        ("exec('GAIN = ' + os.environ['FP_GAIN'])", "", "GAIN"),
        ("from fp_settings import GAIN as FACTOR", "", "FACTOR"),
        ("from fp_settings import GAIN\nTWICE = 2 * GAIN", "", "TWICE"),
        ("import fp_settings\nFACTOR = fp_settings.get('FP_GAIN')", "", "FACTOR"),
        ("if os.environ['FP_GAIN'] == '2': from math import e\nelse: from math import pi as e", "", "e"),
        ("TABLE = numpy.genfromtxt(HERE / 'gain.txt')", "", "TABLE"),
        ("TABLE = torch.tensor(int(os.environ['FP_GAIN']))", "", "TABLE"),
        ("NAMES = {'a', 'b', os.environ['FP_GAIN']}", "", "len(NAMES)"),
        ("ASSEMBLY = '/* mul */ ' + (HERE / 'gain.txt').read_text()", "", "ASSEMBLY"),
        ("OWN = dataclasses.make_dataclass('Own', ['gain'], slots=True)(os.getenv('FP_GAIN'))", "", "OWN.gain"),
        ("GAIN = int(os.environ['FP_GAIN'])\nNOISE = torch.randn(GAIN)", "", "GAIN + NOISE"),
        ("FACTOR = runpy.run_path(str(HERE / 'fp_gain.py'))['GAIN']", "", "FACTOR"),
        ("OTHER_TEXTS = '.py', '**', '/', '['", "part = 'fp_gain'", "importlib.import_module(self.part).GAIN"),
        ("", "", "importlib.import_module(f'fp_plugins.{config[0]}').GAIN"),
    ],
)
def test_a_setting_or_a_computed_import_counts_wherever_it_is_kept(parts, write, monkeypatch):
    digests = []
    for number, gain in enumerate("223"):
        monkeypatch.setenv("FP_GAIN", gain)
        (folder := write()).joinpath("fp_plugins").mkdir()
        for name, text in {
            "fp_set.py": WITH_SETTING.format(*parts),
            "fp_settings.py": "import os\ndef get(name): return int(os.environ[name])\nGAIN = get('FP_GAIN')",
            "fp_gain.py": f"GAIN = {gain}",
            "fp_plugins/one.py": f"GAIN = {gain}",
            "fp_unrelated.py": f"UNUSED = {number}",
            "gain.txt": f"1 {gain}",
        }.items():
            (folder / name).write_text(text)
        digests.append(digest(Registry([str(folder / "fp_set.py")]).get("set")))
    assert digests[0] == digests[1] != digests[2]


def test_a_space_counts_once_the_launcher_reads_it(load, monkeypatch):
    text = FILES["fp_kernel.py"].replace("self.stages +", "len(self.space(problem, None)) +")
    monkeypatch.setitem(FILES, "fp_kernel.py", text)
    assert digest(load("[16, 32]", "[16, 64]")) != digest(load())


def test_the_file_that_calls_a_factory_counts(write):
    made = [Registry([str(write("21", new) / "fp_made.py")]).get("made") for new in ("21", "21", "22")]
    assert digest(made[0]) == digest(made[1]) != digest(made[2])


def test_state_that_a_launch_changes_does_not_move_it(load):
    kernel = load()
    before = digest(kernel)
    kernel.launch(kernel.Problem(n=8), {}, None, None)
    assert sys.modules[type(kernel).__module__].LAUNCHES == 1
    assert digest(type(kernel)()) == before


def test_it_describes_the_code_that_was_loaded_though_the_files_have_changed(load):
    expected, kernel = digest(load()), load()
    for file in Path(sys.modules[type(kernel).__module__].__file__).parent.glob("*.py"):
        file.write_text("changed = True")
    linecache.clearcache()
    assert digest(type(kernel)()) == expected


def test_an_edit_that_keeps_the_size_and_the_second_is_loaded(write):
    folder = write()
    stale = compile("LIMIT = 1", "fp_neighbour.py", "exec")
    status = (file := folder / "fp_neighbour.py").stat()
    (cached := Path(importlib.util.cache_from_source(str(file)))).parent.mkdir(parents=True, exist_ok=True)
    cached.write_bytes(importlib._bootstrap_external._code_to_timestamp_pyc(stale, status.st_mtime, status.st_size))
    Registry([str(folder / "fp_kernel.py")])
    assert sys.modules["fp_neighbour"].LIMIT == 7


PINNED = "960b1dc1b83aae67"


def test_the_digest_is_the_same_in_every_process_release_and_python_version(load, write):
    """If this changes, every stored result of every user turns stale."""
    assert digest(load()) == PINNED
    code = """
import sys; sys.executable = "python"
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.registry import Registry
print(fingerprint(Registry(sys.argv[1:]).get("example"), None, {}))
"""
    command = [sys.executable, "-c", code, str(write() / "fp_kernel.py")]
    env = os.environ | {"PYTHONHASHSEED": "7", "TRITON_INTERPRET": "1"}
    assert subprocess.check_output(command, env=env, text=True).strip() == PINNED


AUTOTUNED = """
import functools, operator, triton, triton.language as tl
from fp_makers import Scaler, times
UNRELATED, SCALE, TABLE = 1, tl.constexpr(2), {"n": 3}

@triton.jit
def helper(x):
    return x * SCALE

def make(shift):
    @triton.jit
    def kernel(x, EVEN: tl.constexpr):
        tl.store(x, helper(tl.load(x)) + shift)
    return kernel

plain = triton.heuristics({"EVEN": lambda a: a["n"] % 2 == 0, "ODD": lambda a: a["n"] % 2 == 1})(make(tl.constexpr(5)))
with_table = triton.heuristics({"EVEN": lambda a: a["n"] % TABLE["n"] == 0})(make(tl.constexpr(6)))
first, second = lambda: 10, lambda: 20
enclosing, bound, method = times([30]), functools.partial(times, [40]), Scaler(50).scale
getter, with_constant = operator.itemgetter("k60"), times((70,))
"""
MAKERS = """
def times(factors): return lambda x: x * factors[0]
class Scaler:
    def __init__(self, factor): self.factor = factor
    def scale(self, x): return x * self.factor
"""


@pytest.mark.parametrize(
    ("name", "old", "new", "changes"),
    [
        ("plain", "= 1,", "= 9,", False),
        ("plain", "constexpr(2)", "constexpr(3)", True),
        ("plain", "constexpr(5)", "constexpr(7)", True),
        ("plain", "x * SCALE", "x + SCALE", True),
        ("plain", "% 2 == 0", "% 4 == 0", True),
        ("plain", "% 2 == 1", "% 4 == 1", True),
        ("with_table", '"n": 3', '"n": 4', True),
        ("first", ": 10", ": 11", True),
        ("first", ": 20", ": 21", False),
        ("second", ": 20", ": 21", True),
        ("enclosing", "[30]", "[31]", True),
        ("bound", "[40]", "[41]", True),
        ("method", "(50)", "(51)", True),
        ("getter", "k60", "k61", True),
        ("with_constant", "70", "71", True),
        ("with_constant", "= 1,", "= 9,", False),
    ],
)
def test_a_function_that_stands_alone_counts_without_the_rest_of_its_script(
    write, monkeypatch, name, old, new, changes
):
    def of(text):
        (folder := write()).joinpath("fp_script.py").write_text(text)
        monkeypatch.syspath_prepend(folder)
        (folder / "fp_makers.py").write_text(MAKERS)
        script = importlib.import_module("fp_script")
        return code_digest(None, (getattr(script, name),), script)

    assert (of(AUTOTUNED.replace(old, new)) != of(AUTOTUNED)) == changes


@pytest.mark.parametrize(
    ("name", "covered"),
    [
        ("matmul", ["matmul.problem", "matmul.kernel", "matmul.tensors", "common.activations"]),
        ("scaled_matmul", ["scaled.problem", "scaled.formats", "scaled.formats.fp8", "scaled.formats.microscaled"]),
        ("attention", ["attention.problem", "attention.tensors"]),
    ],
)
def test_a_built_in_implementation_covers_what_it_shares_and_no_rival(name, covered):
    kernel = Registry().get(name)
    folder = type(kernel).__module__.split(".")[2]
    for own in kernel.implementations:
        reached = reached_modules(kernel, sample_problem(kernel), {"implementation": own})
        reached = {module.removeprefix("warptune.kernels.") for module in reached}
        assert reached >= {*covered, f"{folder}.{own}.launch", f"{folder}.{own}.device"}
        launched = {each for each in kernel.implementations if f"{folder}.{each}.device" in reached}
        assert launched == ({own, "hopper"} if own == "widened" else {own})
        assert not reached & {f"{folder}.baselines", f"{folder}.suites"}


def test_a_held_text_outlasts_an_upgrade_of_its_file(tmp_path, monkeypatch):
    (file := tmp_path / "held_module.py").write_text("def before():\n    return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("held_module")
    modules.hold_texts("held_module")
    file.write_text("def afterwards():\n    return 1000\n")
    assert modules.module_of(module).source.tree.body[0].name == "before"
