"""The tuned ops on CPU tensors, in the interpreter."""

import json
from pathlib import Path

import pytest
from support.cases import attention_op, ops, weight_only
from support.services.child import child_python

from warptune.kernels.core.problems import parse_problem, problem_key
from warptune.kernels.models.architectures import read_model
from warptune.kernels.models.workload import Workload, problems_of
from warptune.runtime.lookup.resolver import registry


@pytest.fixture(scope="module")
def interpreter():
    with child_python(TRITON_INTERPRET="1") as run:
        yield run


@pytest.mark.parametrize("case", ops.CASES + attention_op.CASES)
def test_in_the_interpreter(interpreter, case):
    interpreter(case, "cpu")


@pytest.mark.parametrize("case", weight_only.CASES)
def test_with_4_bit_weights(interpreter, case):
    interpreter(case, "cpu")


def test_the_example_asks_for_the_problems_that_its_model_is_tuned_for(interpreter, tmp_path):
    example = Path(__file__).parents[3] / "examples/decoder_layer.py"
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config, snapshot = tmp_path / "config.json", tmp_path / "pins.json"
    config.write_text(json.dumps(json.loads(example.with_name("llama-3-8b.json").read_text()) | sizes))
    options = "--tokens=1,2,257", "--context=257", f"--snapshot={snapshot}"
    interpreter(ops.run_afresh, example, config, *options)

    def key(kernel, fields):
        return kernel, problem_key(parse_problem(registry().get(kernel), fields))

    derived = problems_of(read_model(config), Workload((1, 2, 257), context=257))
    expected = {key(entry.kernel, each) for entry in derived if entry.layer != "lm_head" for each in entry.problems}
    assert {key(each["kernel"], each["problem"]) for each in json.loads(snapshot.read_text())["answers"]} == expected
