"""A snapshot of version 2 keeps its answers and its wrong configs."""

from pathlib import Path

from warptune.runtime.lookup.snapshot_file import read_snapshot


def test_it_is_read():
    [answer], [wrong] = read_snapshot(Path(__file__).parent / "next/snapshot.json")
    assert (wrong.kernel, wrong.config, wrong.triton) == (answer.kernel, answer.config, "3.6.0")
