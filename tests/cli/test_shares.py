"""What `tune --recording` makes of counted problems, and that routing then uses the results."""

import random

import pytest
import triton
from support.cases.stored import result_for

from warptune._buckets import bucket_end, token_fields
from warptune._recordings import CountedProblem
from warptune.cli._jobs.shares import REACH, budget_of, shares_of
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import parse_problem, problem_fields
from warptune.kernels.core.space import Space
from warptune.kernels.lookup.rank import MAX_DISTANCE
from warptune.records import Answer, Device
from warptune.runtime.lookup import resolver
from warptune.runtime.lookup.snapshot_file import Snapshot
from warptune.runtime.routing.rule import choose

CHANCE = random.Random(0)
LENGTHS = [1, 2, 3, 17, *(CHANCE.randint(1, 2048) for _ in range(12))]
HEADS = {"batch": 1, "heads": 9, "kv_heads": 3, "head_dim": 64}
RANGES = {
    "matmul": [{"m": m, "n": 3072, "k": 576, "epilogue": "swiglu"} for m in LENGTHS]
    + [{"m": 576, "n": 1536, "k": k, "layout": "tn"} for k in LENGTHS],
    "attention": [HEADS | {"q_len": n, "kv_len": n, "causal": True} for n in LENGTHS]
    + [HEADS | {"q_len": 1, "kv_len": n} for n in LENGTHS],
    "rms_norm": [{"m": m, "n": 576} for m in LENGTHS],
}


def test_a_range_of_token_counts_takes_a_few_sizes_and_a_frequent_one_its_own():
    counted = [CountedProblem(problem={"m": m, "n": 576, "k": 1544}, estimated_us=m) for m in range(1, 4097)]
    counted.append(CountedProblem(problem={"m": 700, "n": 576, "k": 1544}, count=10_000, estimated_us=700))
    shares = shares_of({"matmul": counted})
    assert shares[0].problem["m"] == 704
    assert len(shares) <= 9
    assert {(each.problem["n"], each.problem["k"]) for each in shares} == {(576, 1544)}
    assert sum(each.of_time for each in shares) == pytest.approx(1)


def test_the_budget_follows_count_times_time():
    times = {1: (1, 1000), 2: (500, 10), 3: (10, 100), 4: (30, 10), 5: (1, 1)}
    counted = [CountedProblem(problem={"n": n}, count=count, estimated_us=us) for n, (count, us) in times.items()]
    shares = {each.problem["n"]: each.of_budget for each in shares_of({"own": counted})}
    assert list(shares.items()) == [(2, 1), (1, 1 / 2), (3, 1 / 2), (4, 1 / 4), (5, 1 / 8)]
    assert budget_of(1, None, None) == {"trials": None, "seconds": None}
    assert budget_of(1 / 4, None, None) == {"trials": 32, "seconds": None}
    assert budget_of(1 / 8, 3, 60) == {"trials": 1, "seconds": 7.5}


def tuned(kernel, fields, device):
    problem = parse_problem(kernel, fields)
    config = Space(kernel, problem, device).default()
    version = {"triton": triton.__version__, "fingerprint": fingerprint(kernel, problem, config)}
    result = result_for(problem_fields(problem), config, kernel=kernel.name, **version)
    result = result.model_copy(update={"device": device.name, "time_us": 100, "baselines": {"eager": 120}})
    return Answer(
        kernel=kernel.name, problem=result.problem, device=device.name, config=config, match="exact", result=result
    )


@pytest.mark.parametrize("name", RANGES)
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_results_of_those_few_send_every_recorded_problem_to_our_kernel(name, target, monkeypatch):
    assert REACH == MAX_DISTANCE
    kernel, device = resolver.registry().get(name), Device(name="Never Raced", target=target, sm_count=78)
    shares = shares_of({name: [CountedProblem(problem=each) for each in RANGES[name]]})
    known = resolver.Configs(Snapshot([tuned(kernel, each.problem, device) for each in shares], []))
    monkeypatch.setattr(resolver, "_in_use", [known])
    for fields in RANGES[name]:
        bucket = fields | {each: bucket_end(name, each, fields[each]) for each in token_fields(name, fields)}
        choice, _ = choose(name, bucket, device, "fused")
        assert choice.ours, (bucket, choice.reason)
