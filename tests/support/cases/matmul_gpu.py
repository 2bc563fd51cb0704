"""What the GPU tests of the dense, scaled and grouped matmul share. All is built first, and then runs in a child."""

import functools
import runpy
from contextlib import closing, contextmanager
from pathlib import Path

from support.cases import scaled
from support.services.gpu_child import GpuChild, build_all, on_all_cores

from warptune.kernels.common.occupancy import WIDTHS
from warptune.kernels.core.launching import gpu_device
from warptune.kernels.core.registry import Registry
from warptune.tuner.measure.runner import Runner
from warptune.tuner.process.child import Failure

SOURCES = [
    str(Path(__file__).parents[3] / "examples/epilogues.py"),
    str(Path(__file__).parents[1] / "kernels/matmul.py"),
]
# An axis that is shared evenly among its tiles still has some of the full width, whichever that is.
LONG = 8200
_ALLOWED_S = 60


@functools.cache
def registry():
    return Registry(SOURCES)


class Case(scaled.Case):
    kernel = "matmul"

    def registry(self):
        return registry()


def product(m, n, k, **fields):
    return Case({"m": m, "n": n, "k": k} | fields, {})


def every_width(space, swap, widest=256, **changes):
    """Two consumers, and each width up to `widest`."""
    usual = {
        "implementation": "hopper",
        "swap": swap,
        "block_n" if swap else "block_m": 128,
        "consumers": 2,
        "consumer_registers": 232,
        "k_tiles": 1,
        "num_stages": 2,
        "persistent": True,
        "split_k": 1,
        "store": "tma",
    }
    return [
        space.complete(
            usual | {"block_m" if swap else "block_n": width, "store_chunks": 4 if width > 64 else 1} | changes
        )
        for width in WIDTHS
        if width <= widest
    ]


@functools.cache
def _runner(kernels):
    return Runner(kernels, gpu_device(0), 0)


def first_failure(case, configs):
    """By the tuner's own check of the values and the guard bands. A second launch finds what the first left behind."""
    runner = _runner(case.registry())
    runner.load(case.kernel, case.fields, seed=0)
    for config in configs:
        try:
            runner.verify(config)
            runner.verify(config)
        except Failure as failure:
            return f"{failure!r}\n{config}"
    runner.unload()
    return None


@functools.cache
def _names_in(path):
    return runpy.run_path(path)


def _configs_of(path, device, name):
    return _names_in(path)["configs_of"](name, device)


@contextmanager
def checking(request, others=lambda device: []):
    """Gives a function that checks a test's `name`. Its module's `configs_of(name, device)` is a case and configs."""

    def check(name):
        case, configs = listed[name]
        assert configs
        if failure := child.call(_ALLOWED_S, first_failure, case, configs):
            child.close()  # it may have written anywhere
        assert failure is None, failure

    tests = [item for item in request.session.items if item.module is request.module]
    names = [test.callspec.params["name"] for test in tests if hasattr(test, "callspec")]
    with closing(GpuChild()) as child:
        device = child.call(_ALLOWED_S, gpu_device, 0)
        with on_all_cores() as pool:
            found = pool.map(functools.partial(_configs_of, request.module.__file__, device), names)
            listed = dict(zip(names, found, strict=True))
        build_all(device, [(case, each) for case, configs in listed.values() for each in configs] + others(device))
        yield check
