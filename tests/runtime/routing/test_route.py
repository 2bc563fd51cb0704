"""Routed calls, with the real builder process. A stand-in takes the launches, so nothing runs."""

import subprocess
import sys
from collections import Counter

import pytest
import torch
from support.emulator.driver import recording_driver
from triton.runtime import driver

from warptune.kernels.core.estimates import estimated_seconds
from warptune.kernels.core.launching import standing_in_for
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.targets import target_of
from warptune.records import Device
from warptune.runtime import attention, load_snapshot, matmul, save_snapshot
from warptune.runtime.lookup import resolver
from warptune.runtime.ops.op import OPS
from warptune.runtime.routing import builder, route
from warptune.runtime.routing.background import Request
from warptune.runtime.routing.dry_run import Call, NotBuilt, never_compiling
from warptune.runtime.routing.route import Declined, Route, listing, wait_for_builds
from warptune.tuner.compile import StandInDriver

pytestmark = pytest.mark.compiles
H200 = Device(name="NVIDIA H200", target="sm_90", sm_count=132)
FUSED = Route("fused")


@pytest.fixture(autouse=True)
def process():
    resolver._in_use.clear()
    yield
    route.forget_choices()
    resolver._in_use.clear()


@pytest.fixture
def gpu():
    with recording_driver() as recorder, standing_in_for(H200):
        yield recorder


def new(*shape):
    return torch.empty(*shape, dtype=torch.bfloat16)


def outcome(gpu, function, *operands, config=FUSED, **options):
    """The kernels that it started, or why it was declined."""
    try:
        return gpu.watch(lambda: function(*operands, config=config, **options))[1]
    except Declined as declined:
        return declined.reason


def test_another_process_chooses_and_builds_while_calls_are_declined(tmp_path, monkeypatch):
    route.background()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # As Inductor does, with the builder process running.
    a, b, wide = new(1, 512), new(256, 512).T, torch.empty(512, 512)
    call = Call.of(OPS["matmul"], (a, b, None, None, None), ("none", None), H200)
    config = resolver.Configs().answer(resolver.registry().get("matmul"), {"m": 1, "n": 256, "k": 512}, H200)[1].config

    def load():
        monkeypatch.setattr(driver, "_active", stand_in := StandInDriver(target_of(H200)))
        stand_in.get_current_device = lambda: str(tmp_path)  # For which this process has no binaries yet.
        with never_compiling():
            call.dry_run(config, lambda run, kernel, given, options: run(kernel, *given, **options | {"warmup": True}))

    with pytest.raises(NotBuilt):
        load()
    with recording_driver() as gpu, standing_in_for(H200):
        assert outcome(gpu, matmul, a, b) == outcome(gpu, matmul, wide, wide) == "it is being built"
        assert not gpu.built
        assert wait_for_builds(200)
        assert [started.by_launcher for _ in range(2) for started in outcome(gpu, matmul, a, b)] == [True, False]
        assert "not known to be faster" in outcome(gpu, matmul, wide, wide)
        assert sorted(choice.ours for choice in resolver.configs().choices()) == [False, True]
        assert [answer.config for answer in resolver.configs().answers()] == [config]
    load()


def test_when_the_builder_process_dies_pytorch_runs(gpu, caplog):
    assert outcome(gpu, matmul, new(1, 512), new(256, 512).T) == "it is being built"
    route.background()._process.kill()
    assert wait_for_builds(60)
    for n in (256, 128):
        assert "ended with status -9" in outcome(gpu, matmul, new(1, 512), new(n, 512).T)
    assert len(caplog.records) == 1


def test_a_pinned_choice_runs_from_the_first_call_with_no_other_process(gpu, tmp_path):
    a, b = new(40, 512), new(256, 512).T
    assert outcome(gpu, matmul, a, b, config=Route("fused", waits=True))
    save_snapshot(tmp_path / "pins.json")
    load_snapshot(tmp_path / "pins.json")
    assert len(outcome(gpu, matmul, a[:37], b)) == 1
    assert not route._running


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_bucket_that_must_repeat_waits_also_if_a_graphs_pass_opened_it(gpu, tmp_path, monkeypatch, is_pinned):
    a, b = new(40, 512), new(256, 512).T
    call = OPS["matmul"], (a, b, None, None, None), ("none", None), H200
    if is_pinned:
        Route("fused", waits=True).bucket_of(*call)
        save_snapshot(tmp_path / "pins.json")
        load_snapshot(tmp_path / "pins.json")
    else:
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert Route("fused", waits=True).bucket_of(*call).config
    monkeypatch.setattr(route, "never_compiling", lambda: pytest.fail("PyTorch's op would run until ours is built"))
    assert len(outcome(gpu, matmul, a, b)) == 1


def test_new_sizes_take_few_lookups_and_at_most_one_pass_through_the_launcher(gpu):
    q, cache, rows, waiting = new(1, 8, 1, 128), new(2, 1, 2, 600, 128), new(600, 64), Route("fused", waits=True)
    passes = Counter()
    for size in [*range(500, 530)] * 2:
        passes["attention"] += outcome(gpu, attention, q, *cache[..., :size, :], config=waiting)[0].by_launcher
        passes["matmul"] += outcome(gpu, matmul, rows[:size], rows.T, config=waiting)[0].by_launcher
    assert passes["matmul"] == 30
    assert passes["attention"] <= 3
    sizes = [answer.problem.get("kv_len") or answer.problem["m"] for answer in resolver.configs().answers()]
    assert sorted(sizes) == [512, 512, 544, 1024]


def test_a_count_that_its_buckets_config_does_not_fit_gets_its_own(gpu, monkeypatch):
    kernel, rows = resolver.registry().get("matmul"), new(600, 64)
    first = resolver.configs().answer(kernel, {"m": 512, "n": 600, "k": 64}, H200)[1].config
    own, usual = first | {"group_m": 1 if first["group_m"] > 1 else 2}, kernel.rejects
    monkeypatch.setattr(kernel, "rejects", lambda *given: (given[0].m, given[1]) == (500, first) or usual(*given))
    monkeypatch.setattr(type(kernel), "leading_starts", lambda *given: [own])
    assert len(outcome(gpu, matmul, rows[:500], rows.T, config=Route("fused", waits=True))) == 1
    assert [answer.problem["m"] for answer in resolver.configs().answers()] == [512, 500]


def test_token_counts_share_a_tile_where_it_is_expected_to_be_as_quick(monkeypatch):
    kernel, replies, layer = resolver.registry().get("matmul"), [], {"n": 28672, "k": 4096, "epilogue": "swiglu"}
    monkeypatch.setattr(builder._Builder, "_advance", lambda self, call, config, reply: replies.append(reply))
    building, call = builder._Builder(None), Call.of(OPS["matmul"], (), (), H200)
    for m in range(2048, 0, -64):
        building._take(Request(call, layer | {"m": m}, "fused", None))
    shared = [reply.answer for reply in replies]
    own = [resolver.configs().answer(kernel, each.problem, H200)[1] for each in shared]
    assert len({str(each.config) for each in shared}) < 0.7 * len({str(each.config) for each in own})
    for pair in zip(shared, own, strict=True):
        problem = parse_problem(kernel, pair[0].problem)
        assert not kernel.rejects(problem, pair[0].config, H200)
        ours, best = (estimated_seconds(kernel, problem, each.config, H200, {}) for each in pair)
        assert ours <= 1.02 * best


HASH_ALL = """
import sys
from triton.runtime.jit import JITFunction
import warptune.kernels.core.registry

ours = [module for name, module in sorted(sys.modules.items()) if name.endswith(".device") and "warptune" in name]
functions = [each for module in ours for each in vars(module).values() if isinstance(each, JITFunction)]
for each in functions[:: int(sys.argv[1])]:
    print(each.fn.__module__, each.fn.__name__, each.cache_key)
"""


def test_a_kernels_cache_key_does_not_depend_on_which_were_hashed_before():
    printed = [subprocess.check_output([sys.executable, "-c", HASH_ALL, step]) for step in ("1", "-1")]
    assert len(forwards := set(printed[0].splitlines())) > 100
    assert forwards == set(printed[1].splitlines())


def test_what_no_kernel_can_express_is_declined(gpu):
    narrow = new(1, 2, 16, 8)
    assert "head_dim" in outcome(gpu, attention, narrow, narrow, narrow)
    assert "bfloat16, float16 or float32" in outcome(gpu, matmul, *[torch.empty(4, 4, dtype=torch.float64)] * 2)
    assert not route._running


def test_problems_are_listed_at_their_own_sizes_with_no_gpu():
    seen = Counter()
    with listing(lambda kernel, problem: seen.update([(kernel, problem["m"], problem["n"])])), torch.device("cpu"):
        for m in (777, 777, 3):
            with pytest.raises(Declined):
                matmul(new(m, 64), new(576, 64).T, config=FUSED)
    assert seen == {("matmul", 777, 576): 2, ("matmul", 3, 576): 1}
