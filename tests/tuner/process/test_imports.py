"""A worker must start, and the interpreter be chosen, before torch and Triton are imported."""

import subprocess
import sys

PROGRAM = """
import sys
import warptune.tuner.debug, warptune.tuner.selftest
from warptune.tuner.process import child, platform, worker, worker_process
print(sorted({"torch", "triton", "optuna", "numpy"} & sys.modules.keys()))
"""


def test_the_modules_that_start_a_worker_import_no_heavy_library():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "[]\n"
