"""A stored `autotune-2` winner keeps naming its kernel's source, on any Python and Triton."""

import runpy
from pathlib import Path

from warptune.records import Result, autotuned_source
from warptune.runtime.autotuning.standalone import source_digest

SAMPLES = Path(__file__).parent / "0.2.0"


def test_the_digest_of_a_kernels_source_stays_the_same():
    winner = Result.model_validate_json((SAMPLES / "autotuned.jsonl").read_text())
    assert autotuned_source(winner) == source_digest(runpy.run_path(str(SAMPLES / "autotuned.py"))["count"])
