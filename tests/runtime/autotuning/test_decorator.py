"""The decorator. A process either interprets or compiles, so the cases in `support/cases/` run in children."""

import ast
import json
import sys
from pathlib import Path

import pytest
from support.services.command import Command

ROOT = Path(__file__).parents[3]
CASES = ROOT / "tests/support/cases"
# Each script, and the other files whose cases it runs.
SCRIPTS = {"autotune.py": [], "autotune_made_up.py": ["autotune_checks.py"], "autotune_spaces.py": []}
# A case is a function with no parameters and no decorator.
NAMES = {
    node.name: script
    for script, others in SCRIPTS.items()
    for file in (script, *others)
    for node in ast.parse((CASES / file).read_text()).body
    if isinstance(node, ast.FunctionDef) and not ast.unparse(node.args) and not node.decorator_list
}
ANYWHERE = [name for name in NAMES if not name.startswith("gpu_")]


def python(folder, **env):
    return Command(folder, program=[sys.executable], env={"WARPTUNE_DB": f"sqlite:///{folder}/a.db", **env})


def endings(run, names):
    printed = (run(CASES / script, *(name for name in names if NAMES[name] == script)).stdout for script in SCRIPTS)
    return {name: ending for each in printed for name, ending in json.loads(each).items()}


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    return endings(python(tmp_path_factory.mktemp("cases"), TRITON_INTERPRET="1"), ANYWHERE)


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    return endings(python(tmp_path_factory.mktemp("cases")), NAMES)


@pytest.mark.parametrize("case", ANYWHERE)
def test_in_the_interpreter(interpreted, case):
    assert interpreted[case] is None, interpreted[case]


@pytest.mark.gpu
@pytest.mark.parametrize("case", NAMES)
def test_on_a_gpu(on_gpu, case):
    assert on_gpu[case] is None, on_gpu[case]


def test_the_example_tunes(tmp_path):
    run = python(tmp_path, TRITON_INTERPRET="1", TRITON_PRINT_AUTOTUNING="1")
    printed = run(ROOT / "examples/autotune_softmax.py").stdout
    assert "triton:autotune_softmax.softmax_in_place" in printed
    assert "timed 6 of 6 configs" in printed


BUILD = """
import os, threading, torch, triton
from support.cases.autotune import PRODUCTS, autotune, product
from warptune.kernels.core.targets import TARGETS
from warptune.runtime.autotuning.compile import build_all, fits
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.tuner.compile import StandInDriver

triton.runtime.driver.set_active(StandInDriver(TARGETS["sm_90"]))
os.sched_getaffinity = lambda process: {0, 1}
# A build can end only while another is under way.
pair, builders = threading.Barrier(2), []
triton.knobs.compilation.listener = lambda **build: builders.append(pair.wait(60))
x = torch.empty(64, 64, dtype=torch.float16)
small = [PRODUCTS[0], PRODUCTS[3], PRODUCTS[4]]
call = KernelCall(autotune(small, key=[])(product), (x, x, x, 64), {"grid": (1,), "warmup": False})
with triton.AsyncCompileMode(None):
    build_all(call.build, small)
assert sorted(builders) == [0, 1]
assert all("mma" in call.build(config).asm["ptx"] for config in small[::2])
assert len(builders) == 2
try:
    call.build(PRODUCTS[3]).asm  # Triton 3.8 raises only when the build is used.
except triton.compiler.errors.CompileTimeAssertionFailure:
    print("refused again")

# Triton remembers that a binary is too large, and then raises only when it is launched.
triton.runtime.driver.active.launcher_cls = lambda source, metadata: print
triton.compiler.compiler.max_shared_mem = lambda device: -1
assert [fits(call, small[0]) for _ in range(2)] == [False, False]
"""


@pytest.mark.compiles
def test_candidates_build_at_the_same_time_and_a_failure_stops_no_other_nor_is_forgotten(tmp_path):
    program = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n{BUILD}"
    assert python(tmp_path)("-c", program).stdout == "refused again\n"


SEARCH_BUILD = """
import math, time, torch, triton
from support.cases.autotune import autotune, product
from warptune.kernels.core.targets import TARGETS
from warptune.records import Device
from warptune.runtime.autotuning import builders
from warptune.runtime.autotuning.candidates import Candidates
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.trials import Trials
from warptune.tuner.compile import StandInDriver

def stall(args):
    time.sleep(600 * (args["BLOCK"] == 64))
    return 0

kernel = triton.heuristics({"num_ctas": lambda args: 1 + stall(args)})(product)
tuner = autotune(space={"BLOCK": [16, 64, 128], "DEPTH": [8, 16, 128], "num_stages": [2, 8]}, key=[])(kernel)
x = torch.empty(64, 64, dtype=torch.float16)
call, candidates = KernelCall(tuner, (x, x, x, 4096), {"grid": (1,), "warmup": False}), Candidates.of(tuner, {})
device = Device(name="a", target="sm_90", sm_count=1)
pool = builders.Builders(Trials(call), candidates, device, 2)

def outcome(*values):
    pool.start(dict(zip(["BLOCK", "DEPTH", "num_stages"], values), num_warps=4, num_ctas=1))
    return getattr(pool.next(math.inf, 0.0).outcome, "status", "ok")

print(outcome(16, 16, 2), outcome(16, 8, 2), outcome(128, 128, 8))
builders._LEAST_S, builders._FEWEST_FOR_MEDIAN, builders._TIMES_MEDIAN = 0.1, 1, 0
print(outcome(64, 16, 2), pool.under_way)
pool.stop()
triton.runtime.driver.set_active(StandInDriver(TARGETS["sm_90"]))
triton.knobs.compilation.listener = lambda cache_hit, **_: print(cache_hit)
call.build(triton.Config({"BLOCK": 16, "DEPTH": 16}, num_stages=2))
"""


@pytest.mark.compiles
def test_a_searchs_builders_fill_the_cache_and_report_what_fails_or_stalls(tmp_path):
    program = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n{SEARCH_BUILD}"
    printed = python(tmp_path, TRITON_CACHE_DIR=str(tmp_path))("-c", program).stdout
    assert printed == "ok compile_error out_of_resources\ntimeout []\nTrue\n"
