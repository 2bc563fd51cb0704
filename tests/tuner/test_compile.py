"""Builds for a real target with no GPU, in children that can be killed."""

import os
from contextlib import closing
from unittest import mock

import psutil
import pytest
import torch
import triton
from support.services.server import still_alive, wait_until
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime.cache import triton_key

from warptune.kernels.common.epilogue import plain_axes
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.targets import nominal_device
from warptune.tuner.measure.runner import Runner
from warptune.tuner.process.child import Failure
from warptune.tuner.process.pool import ProcessPool
from warptune.tuner.task import Task
from warptune.tuner.tune import tune


@pytest.fixture(scope="module")
def pool(sources):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a forked child cannot use its parent's thread pool
    triton_key()  # slow, and the children inherit it
    with closing(ProcessPool(Registry(sources), nominal_device("sm_90"), gpu=None, builders=2)) as pool:
        yield pool
    torch.set_num_threads(threads)


def build(pool, fault, allowed_s=120):
    pool.builders[0].send(allowed_s, "build", "unbuildable", {"n": 256}, {"fault": fault})
    while (child := pool.next_reply()) is None:
        pass
    return child.receive()


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("odd_block", "compile_error", ["must be a power of 2", "tl.arange(0, BLOCK)"]),
        ("many_warps", "out_of_resources", ["2,048 threads"]),
        ("much_shared", "out_of_resources", ["bytes of shared memory", "232,448"]),
        ("abort", "crashed", ["signal 6 (Aborted) while building\nlast words"]),
        ("hang", "timeout", ["while building"]),
    ],
)
def test_a_failed_build_gets_its_status_and_the_next_one_works(pool, fault, status, words):
    with pytest.raises(Failure) as failure:
        build(pool, fault, allowed_s=0.3 if fault == "hang" else 120)
    assert failure.value.status == status
    assert all(word in failure.value.detail for word in words), failure.value.detail
    assert build(pool, "good").resources.registers > 0


def test_a_launch_that_reads_its_data_is_left_to_the_gpus_process(pool):
    assert build(pool, "reads_data") is None


def test_builders_and_the_runner_work_through_a_space_together(pool):
    *trials, result = tune(Task(kernel="tiny", problem={"n": 4}, trials=100), pool)
    assert sorted(tuple(trial.config.values()) for trial in trials) == [(b, u) for b in (1, 2, 4) for u in (1, 2)]
    assert all(trial.status == "ok" and trial.compile_s is not None for trial in trials)
    assert result.device == "sm_90"


def test_a_runner_that_dies_while_idle_is_replaced_and_no_config_is_blamed(pool):
    task, config = Task(kernel="tiny", problem={"n": 4}), {"block": 1, "unroll": 1}
    pool.call(task, 60, "verify", config)
    (runner := psutil.Process(pool.runner._pid)).kill()
    wait_until(lambda: not still_alive([runner]), "the runner to end")
    assert pool.call(task, 60, "trial", config, None) > 0


def test_a_dropped_build_ends_in_the_same_process_unless_it_hangs(pool):
    quick, hanging = pool.builders
    for builder, fault in ((quick, "good"), (hanging, "hang")):
        builder.send(120, "build", "unbuildable", {"n": 256}, {"fault": fault})
        pool.drop_build(builder)
    pool.release()
    pool.settle()
    assert (quick.alive, quick.busy, hanging.alive) == (True, False, False)


def test_dropped_builds_leave_builders_for_the_next_task(pool):
    for builder in pool.builders:
        builder.send(120, "build", "unbuildable", {"n": 256}, {"fault": "hang"})
        pool.drop_build(builder)
    assert pool.idle_builder() is not None
    assert sorted(builder.busy for builder in pool.builders) == [False, True]
    *trials, _ = tune(Task(kernel="tiny", problem={"n": 4}, trials=3), pool)
    assert [trial.status for trial in trials] == ["ok"] * 3


def test_torch_compile_leaves_the_runner_with_the_builders_cache():
    with mock.patch.dict(os.environ):
        os.environ.pop("TRITON_CACHE_DIR", None)
        builders_cache = triton.knobs.cache.dir
        Runner(Registry(), nominal_device("sm_90"), None)
        device = DeviceProperties("cuda", 0, 132, 90)
        CachingAutotuner(plain_axes, {"device": device}, [triton.Config({})], None, [], False, None, inductor_meta={})
        assert triton.knobs.cache.dir == builders_cache
