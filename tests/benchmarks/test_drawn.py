import json
import subprocess
import sys
from pathlib import Path

import pytest

from warptune.kernels.attention import suites as attention_suites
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


def test_a_seed_gives_24_attentions_of_every_kind_and_width():
    kernel = Registry().get("attention")
    assert suite(kernel, "drawn") == attention_suites.drawn(0) != attention_suites.drawn(1)
    for seed in range(20):
        problems = [parse_problem(kernel, fields) for fields in attention_suites.drawn(seed)]
        kinds = [(each.q_len > 1) + (each.q_len == each.kv_len) for each in problems]
        assert sorted(kinds) == [0] * 8 + [1] * 8 + [2] * 8
        assert len({(kind, each.head_dim) for kind, each in zip(kinds, problems, strict=True)}) == 3 * 4
        assert max(each.kv_len for each in problems) <= 16384


def test_the_benchmark_writes_a_seeds_problems(tmp_path):
    file = tmp_path / "problems.json"
    subprocess.run([sys.executable, SCRIPT, "grouped_matmul", "--seed=5", "--write", file], check=True)
    assert json.loads(file.read_text()) == drawn(EXPERTS, 5)
