"""Parsing problems, and the keys that they are stored under."""

import itertools
from types import SimpleNamespace
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, PositiveInt

from warptune import InvalidInput
from warptune.kernels import DType, Exact
from warptune.kernels.core.problems import (
    distance,
    family_key,
    parse_field,
    parse_problem,
    problem_fields,
    problem_key,
    sizes,
    suite,
)
from warptune.kernels.matmul import Matmul


def parsed(schema, **fields):
    return parse_problem(SimpleNamespace(name="example", Problem=schema), fields)


class Old(BaseModel):
    heads: Annotated[PositiveInt, Exact]
    n: PositiveInt
    dtype: DType = "bfloat16"


class New(Old):
    causal: bool = False
    scale: float = 1
    bits: Literal[4, 8] = 8
    window: int | None = None
    batch: PositiveInt = 1
    note: str = pydantic.Field(default_factory=str)
    accumulator: DType = "fp32"
    kv_heads: Exact | None = None

    @pydantic.model_validator(mode="after")
    def as_many_kv_heads(self):
        self.kv_heads = self.kv_heads or self.heads
        return self


def test_a_key_is_sorted_json_with_aliases_resolved_and_defaults_left_out():
    def key(**fields):
        return problem_key(parse_problem(Matmul(), {"n": "2", "m": 1, "k": 3.0, **fields}))

    assert key() == key(dtype="BF16", layout="nt", aligned="true") == '{"k":3,"m":1,"n":2}'
    assert key(dtype="half") == key(dtype="torch.float16") == '{"dtype":"float16","k":3,"m":1,"n":2}'


@pytest.mark.parametrize("given", [{}, {"scale": "1.0", "bits": "8", "accumulator": "float32", "kv_heads": 4}])
def test_new_fields_at_their_defaults_keep_the_keys(given):
    old, new = parsed(Old, heads=4, n=9, dtype="fp16"), parsed(New, heads=4, n=9, dtype="fp16", **given)
    assert problem_key(new) == problem_key(old) == '{"dtype":"float16","heads":4,"n":9}'
    assert family_key(new) == family_key(old) == '{"dtype":"float16","heads":4}'
    assert (new.accumulator, new.kv_heads) == ("float32", 4)


def test_different_problems_have_different_keys_and_fields_read_back():
    options = {"heads": [2, 4], "kv_heads": [2, 4], "scale": [1, 2.5], "window": [None, 0], "note": ["", "null"]}
    problems = [
        parsed(New, n=1, **dict(zip(options, row, strict=True))) for row in itertools.product(*options.values())
    ]
    assert len(set(map(problem_key, problems))) == 32
    assert all(problem_key(parsed(New, **problem_fields(problem))) == problem_key(problem) for problem in problems)


def test_only_integers_that_are_not_exact_are_sizes():
    assert sizes(parsed(New, heads=4, n=9, window=3, kv_heads=2, causal=True)) == {"n": 9, "window": 3, "batch": 1}
    assert distance({"m": 16, "n": 8}, {"m": 128, "n": 128}) == 5


@pytest.mark.parametrize(
    ("change", "field", "message"),
    [
        ({"n": 0}, "n", "greater than 0"),
        ({"n": True}, "n", "must be an integer"),
        ({"n": 1.5}, "n", "integer"),
        ({"n": 2**60}, "n", "too large"),
        ({"dtpye": "fp16"}, "dtpye", "Did you mean 'dtype'"),
        ({"dtype": "fp7"}, "dtype", "bfloat16"),
        ({"scale": "nan"}, "scale", "finite"),
        ({"note": "a\0"}, "note", "printable"),
    ],
)
def test_a_bad_field_is_named(change, field, message):
    with pytest.raises(InvalidInput, match=message) as refusal:
        parsed(New, **{"heads": 1, "n": 1, **change})
    assert refusal.value.field == field


def test_missing_fields_and_unknown_suites_are_named():
    with pytest.raises(InvalidInput, match="needs n, k"):
        parse_problem(Matmul(), {"m": 1})
    with pytest.raises(InvalidInput, match="Did you mean 'llm'"):
        suite(Matmul(), "lmm")


def test_a_validator_that_raises_is_reported_with_its_place():
    class Faulty(BaseModel):
        n: Annotated[int, pydantic.AfterValidator(lambda n: 8 // n)]

    with pytest.raises(InvalidInput, match=r"example.Problem failed: ZeroDivisionError.*test_problems.py, line"):
        parsed(Faulty, n=0)


def test_a_filter_value_is_read_as_its_field_would_be():
    assert [parse_field(Matmul(), *pair) for pair in (("m", "16"), ("dtype", "bf16"))] == [16, "bfloat16"]
