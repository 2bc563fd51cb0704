"""`warmup` of ranges: real builds for sm_90, in forked children."""

import os

import pytest
import triton
import triton.language as tl
from support.kernels.estimated import Estimated

from warptune import InvalidInput
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.targets import nominal_device
from warptune.runtime import precompile as precompiling
from warptune.runtime import snapshots, warmup
from warptune.runtime.lookup import resolver
from warptune.runtime.lookup.resolver import Configs, configs, registry
from warptune.tuner.compile import dry_run

pytestmark = pytest.mark.compiles
DEVICE = nominal_device("sm_90")


@pytest.fixture(autouse=True)
def new_configs(monkeypatch):
    monkeypatch.setattr(resolver, "_in_use", [Configs()])


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """What any process compiled, as its id and the cache's key. Loads from the cache are in `compiles.loads`."""

    def listed():
        return [tuple(line.split()) for line in log.read_text().splitlines()]

    def listener(*, metadata, cache_hit, **_):
        listed.loads.append(metadata["hash"])
        if not cache_hit:
            with log.open("a") as file:
                print(os.getpid(), metadata["hash"], file=file)

    (log := tmp_path / "compiles").touch()
    listed.loads = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", listener)
    return listed


@pytest.fixture
def copying(monkeypatch, tmp_path):
    """A user's kernel of two launches. The first follows the config, and both are specialised on the size."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))

    @triton.jit
    def copy(out, x, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n), at < n)

    class Copying(Estimated):
        def launch(self, problem, config, out, x):
            for block in config["block"], 1024:
                copy[(triton.cdiv(problem.n, block),)](out, x, problem.n, BLOCK=block)

    own = Registry()
    kernel = own.adopt(Copying)
    for module in precompiling, snapshots:
        monkeypatch.setattr(module, "registry", lambda: own)
    monkeypatch.setattr(precompiling, "_CHUNK", 16)
    return kernel


def rehearse(kernel, answer):
    dry_run(kernel, parse_problem(kernel, answer.problem), answer.config, DEVICE)


def warmed(kernel, fields):
    lookups = snapshots.lookups_of({kernel.name: [fields]}, DEVICE)
    return precompiling.precompile(lookups, DEVICE, lambda answer: rehearse(kernel, answer))


def test_children_make_each_build_once_and_no_call_in_the_range_compiles_or_loads(copying, compiles):
    answers = warmed(copying, {"n": range(1, 100)})
    builders, builds = zip(*compiles(), strict=True)
    assert len(builds) == len(set(builds)) == 8  # Three kinds of size for each of two blocks, less 1 for the larger.
    assert str(os.getpid()) not in builders
    assert configs().answers() == []
    compiles.loads.clear()
    for n, answer in enumerate(answers, 1):
        assert answer == configs().answer(copying, {"n": n}, DEVICE)[1]
        rehearse(copying, answer)
    assert (len(answers), compiles.loads) == (99, [])


def test_what_kills_a_child_is_done_here(copying, compiles, monkeypatch, caplog):
    parent, launch = os.getpid(), copying.launch
    monkeypatch.setattr(copying, "launch", lambda *given: launch(*given) if os.getpid() == parent else os._exit(3))
    assert [answer.problem["n"] for answer in warmed(copying, {"n": range(2, 6)})] == [2, 3, 4, 5]
    assert [builder for builder, _ in compiles()] == [str(parent)] * 2
    assert "exited with status 3" in caplog.text


@pytest.mark.parametrize(
    ("name", "fields"), [("matmul", {}), ("scaled_matmul", {}), ("grouped_matmul", {"experts": 8})]
)
def test_the_matmuls_are_ready_for_every_size_of_a_range(name, fields, compiles):
    kernel = registry().get(name)
    answers = warmed(kernel, {"m": range(1001, 1008), "n": 4096, "k": 4096, **fields})
    assert str(os.getpid()) not in [builder for builder, _ in compiles()]
    compiles.loads.clear()
    for m in range(1001, 1008):
        rehearse(kernel, configs().answer(kernel, answers[0].problem | {"m": m}, DEVICE)[1])
    assert compiles.loads == []


def test_ranges_give_an_answer_for_each_combination_in_order():
    wanted = [{"m": range(1, 3), "n": range(16, 0, -8), "k": 8}, {"m": range(0), "n": 8, "k": 8}]
    assert [(a.problem["m"], a.problem["n"]) for a in warmup({"matmul": wanted})] == [(1, 16), (1, 8), (2, 16), (2, 8)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"m": range(8)}, "m is 0"),
        ({"m": range(8, -1, -1)}, "m is 0"),
        ({"m": range(1, 10**30)}, "at most 262,144"),
        ({"m": range(1, 1000), "n": range(1, 1000)}, "at most 262,144"),
        ({"m": 1, "dtype": range(3)}, "dtype is"),
    ],
)
def test_a_bad_range_is_refused(fields, message):
    with pytest.raises(InvalidInput, match=message):
        warmup({"matmul": [{"n": 8, "k": 8, **fields}]})


def test_an_invalid_size_inside_a_range_is_not_blamed_on_a_child(caplog):
    with pytest.raises(InvalidInput, match="n must be even"):
        warmed(registry().get("matmul"), {"m": 8, "n": range(64, 67), "k": 64, "epilogue": "swiglu"})
    assert caplog.text == ""
