"""The tile scheduler of the Gluon attention kernels, which cannot themselves be interpreted."""

import os
import subprocess
import sys

from support.services.server import SUPPORT


def test_each_row_is_visited_once_and_sees_each_of_its_keys_once_and_no_other():
    command, interpreted = (
        [sys.executable, SUPPORT / "cases/attention_schedule.py"],
        os.environ | {"TRITON_INTERPRET": "1"},
    )
    run = subprocess.run(command, env=interpreted, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
