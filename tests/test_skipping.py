"""The rules of conftest.py, tried on a suite of its own."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SUITE = """
import os, pytest

def test_surroundings():
    assert "WARPTUNE_DB" not in os.environ
    assert os.environ["XDG_DATA_HOME"] != "/the/users/data"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""

def test_lacks_a_browser():
    pytest.skip("no browser")

@pytest.mark.gpu
@pytest.mark.skip(reason="another card")
def test_on_a_gpu():
    pass
"""


@pytest.mark.parametrize(
    ("ci", "outcomes"),
    [("", {"passed": 1, "skipped": 3}), ("true", {"passed": 1, "skipped": 1, "failed": 1, "errors": 1})],
)
def test_only_gpu_tests_may_skip_in_ci(pytester, monkeypatch, ci, outcomes):
    surroundings = {"CI": ci, "WARPTUNE_DB": "x", "XDG_DATA_HOME": "/the/users/data", "CUDA_VISIBLE_DEVICES": "0"}
    for name, value in surroundings.items():
        monkeypatch.setenv(name, value)
    pytester.makeini(f"[pytest]\npythonpath = {TESTS}\nmarkers = gpu")
    pytester.makeconftest((TESTS / "conftest.py").read_text())
    pytester.makepyfile(test_suite=SUITE, test_module="import pytest; pytest.importorskip('not_installed')")
    pytester.runpytest_subprocess("--continue-on-collection-errors").assert_outcomes(**outcomes)
