"""What changes a fingerprint, and what does not."""

import ast
import importlib
import itertools
import sys

import pytest

from warptune.kernels.core import syntax
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.registry import Registry

NEIGHBOUR = """
LIMIT = 7
TABLE = {"small": 1}

def clamp(value):
    return min(value, LIMIT)
"""
SOURCE = '''
import functools
import triton
import triton.language as tl
import NEIGHBOUR as neighbour
from NEIGHBOUR import TABLE
from support.kernels.tiny import Tiny

FACTOR = tl.constexpr(2)
TILES = {"wide": 128}
WARPS = [4, 8]
UNUSED = 1
LOG, CACHE, LAUNCHES = [], {}, 0

@triton.jit
def scaled(x):
    return x * FACTOR

@triton.jit
def body(x, BLOCK: tl.constexpr):
    tl.store(x, scaled(tl.load(x)))

def programs(n, by=3):
    return neighbour.clamp(n // by) + TABLE["small"]

halved = functools.partial(programs, by=2)

class Base(Tiny):
    def launch(self, problem, config, out, x):
        self.base_ran = "base"

class Example(Base):
    name = "example"
    stages = 5
    calls = []

    def __init__(self):
        self.width = 16

    def reference(self, problem, x):
        return x.double()

    def launch(self, problem, config, out, x):
        """Starts it."""
        global LAUNCHES
        LAUNCHES += 1
        LOG.append(f"{problem.n:>{self.width}} at {LAUNCHES!r:>4}")
        self.calls.append([UNUSED for UNUSED in range(2)])
        CACHE[problem.n] = lambda: programs(problem.n)
        super().launch(problem, config, out, x)
        if out is not None:
            body[(programs(problem.n), halved(8))](x, TILES["wide"], num_warps=WARPS[0], num_stages=self.stages)
'''
COPIES = itertools.count()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def loaded(old="", new=""):
        assert old in SOURCE + NEIGHBOUR
        folder = tmp_path / (name := f"fingerprinted_{next(COPIES)}")
        folder.mkdir()
        (folder / f"{name}_neighbour.py").write_text(NEIGHBOUR.replace(old, new))
        (folder / f"{name}.py").write_text(SOURCE.replace(old, new).replace("NEIGHBOUR", f"{name}_neighbour"))
        return Registry([str(folder / f"{name}.py")]).get("example")

    return loaded


def digest(kernel):
    return fingerprint(kernel, kernel.Problem(n=8), {})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        global LAUNCHES\n", "# a comment at the margin\n\n        global LAUNCHES  # and another\n"),
        ('TILES["wide"], num', "\n  (TILES['wide']),\nnum"),
        ("Starts it.", "Other words."),
        ("def programs(n, by=3):", 'def programs(n: int, by: int = 3) -> int:\n    """Now documented."""'),
        ("UNUSED = 1", "UNUSED = 2"),
        ("x.double()", "x.float()"),
    ],
)
def test_what_does_not_run_does_not_change_it(load, old, new):
    assert digest(load(old, new)) == digest(load())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("out is not None", "out is None"),
        ("x * FACTOR", "x + FACTOR"),
        ("constexpr(2)", "constexpr(3)"),
        ("BLOCK: tl.constexpr", "BLOCK"),
        ("n // by", "n % by"),
        ("min(value", "max(value"),
        ("LIMIT = 7", "LIMIT = 8"),
        ('"small": 1', '"small": 2'),
        ('"wide": 128', '"wide": 256'),
        ("[4, 8]", "[8, 8]"),
        ("by=2", "by=4"),
        ("stages = 5", "stages = 6"),
        ("width = 16", "width = 32"),
        ('"base"', '"changed"'),
    ],
)
def test_reached_code_and_constants_change_it(load, old, new):
    assert digest(load(old, new)) != digest(load())


def test_state_that_a_launch_changes_does_not_move_it(load):
    kernel = load()
    before = digest(kernel)
    kernel.launch(kernel.Problem(n=8), {}, None, None)
    assert sys.modules[type(kernel).__module__].LAUNCHES == 1
    assert digest(type(kernel)()) == before


def test_it_describes_the_code_that_was_loaded_though_the_file_has_changed(load):
    kernel = load()
    with open(sys.modules[type(kernel).__module__].__file__, "w") as file:
        file.write("\n\n" + SOURCE.replace("n // by", "n % by"))
    assert digest(type(kernel)()) == digest(load())


def test_the_digest_is_the_same_in_every_release_and_python_version(load):
    """If this changes, every stored result of every user turns stale."""
    assert digest(load()) == "3be45bd8db91279f"


def test_a_held_text_outlasts_an_upgrade_of_its_file(tmp_path, monkeypatch):
    (file := tmp_path / "held_module.py").write_text("def answer():\n    return 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("held_module")
    syntax.hold_texts("held_module")
    file.write_text("def answer():\n    return 1000\n")
    assert ast.unparse(syntax.statements_of(module.answer)[0].body) == "return 1"
