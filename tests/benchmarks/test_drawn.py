import json
import subprocess
import sys
from pathlib import Path

import pytest

from warptune.kernels.core.problems import parse_problem, suite
from warptune.kernels.core.registry import Registry
from warptune.kernels.models.public import EXPERTS, PROJECTIONS, drawn

SCRIPT = Path(__file__).parents[2] / "benchmarks/drawn.py"


@pytest.mark.parametrize(
    ("name", "models"), [("matmul", PROJECTIONS), ("scaled_matmul", PROJECTIONS), ("grouped_matmul", EXPERTS)]
)
def test_a_seed_gives_48_valid_problems_of_every_model(name, models):
    kernel = Registry().get(name)
    assert suite(kernel, "drawn") == drawn(models, 0) != drawn(models, 1)
    for seed in range(20):
        problems = drawn(models, seed)
        assert len({parse_problem(kernel, fields) for fields in problems}) == 48
        assert 1 <= min(sizes := [fields["m"] for fields in problems]) < 16 < 512 < max(sizes) <= 8192
        for shapes in models.values():
            assert any(shape.items() <= fields.items() for shape in shapes for fields in problems)


def test_the_benchmark_writes_a_seeds_problems(tmp_path):
    file = tmp_path / "problems.json"
    subprocess.run([sys.executable, SCRIPT, "grouped_matmul", "--seed=5", "--write", file], check=True)
    assert json.loads(file.read_text()) == drawn(EXPERTS, 5)
