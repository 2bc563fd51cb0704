"""The budgets, against configs that have run on a GPU."""

import gzip
import json
from pathlib import Path

import pytest
from support.cases.scaled import registry

from warptune.kernels import shipped
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device

FOLDER = Path(shipped.__file__).parent


def refused(name, fields, configs):
    kernel = registry().get(name)
    space = Space(kernel, parse_problem(kernel, fields), nominal_device("sm_90"))
    return [(reason, config) for config in configs if (reason := space.rejects(config))]


@pytest.mark.parametrize("name", ["matmul", "scaled_matmul", "grouped_matmul"])
def test_every_shipped_winner_is_legal(name):
    lines = [
        line for path in FOLDER.glob(f"{name}-*.jsonl.gz") for line in gzip.decompress(path.read_bytes()).splitlines()
    ]
    assert lines
    for result in map(json.loads, lines):
        assert refused(name, result["problem"], [result["config"]]) == []


@pytest.mark.parametrize("name", ["matmul", "scaled_matmul", "grouped_matmul"])
def test_shipped_trials_are_legal(name):
    jobs = [json.loads(gzip.decompress(path.read_bytes())) for path in FOLDER.glob(f"{name}-*.job.gz")]
    assert jobs
    for task in (task for job in jobs for task in job["tasks"]):
        for reason, config in refused(name, task["problem"]["fields"], [trial["config"] for trial in task["trials"]]):
            # The changelog names these: they lack 2 KiB, and fit with 8 store chunks.
            assert (name, config["block_m"] + config["block_n"]) in {("scaled_matmul", 384), ("grouped_matmul", 384)}, (
                reason
            )
            assert refused(name, task["problem"]["fields"], [config | {"store_chunks": 8}]) == []
