"""The rule that says which stored result answers."""

import random
from datetime import UTC, datetime

import pytest
import triton

from warptune import Device, Provenance, Result
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import family_key, parse_problem, problem_fields
from warptune.kernels.core.space import Space
from warptune.kernels.lookup.query import OpaqueQuery
from warptune.kernels.lookup.rank import best_of, choose
from warptune.kernels.matmul import Matmul

pytestmark = pytest.mark.usefixtures("no_estimates")
KERNEL = Matmul()
CARD = Device(name="Test Card", target="sm_90", sm_count=132)


def problem(**changes):
    return parse_problem(KERNEL, {"m": 512, "n": 512, "k": 512, **changes})


def stored(config=None, *, device=CARD, source="tuned", day=1, made_by=triton.__version__, digest=None, **changes):
    tuned = problem(**changes)
    config = Space(KERNEL, tuned, device).complete(config or {"loads": "pointer"})
    provenance = Provenance(
        device=device,
        triton=made_by,
        fingerprint=digest or fingerprint(KERNEL, tuned, config),
        measured_at=datetime(2026, 1, day, tzinfo=UTC),
    )
    fields = {"problem": problem_fields(tuned), "config": config, "provenance": provenance, "source": source}
    return Result(kernel="matmul", device=device.name, time_us=10.0, **fields)


def test_the_order_is_exact_stale_nearest_stale_for_other_sizes_default():
    ladder = [
        ("exact", stored(source="shipped")),
        ("stale", stored(made_by="2.0.0", day=2)),
        ("stale", stored(digest="other code")),
        ("nearest", stored(m=600)),
        ("nearest", stored(m=256, day=9)),
        ("stale", stored(m=513, made_by="2.0.0")),
    ]
    for step, (match, result) in enumerate(ladder):
        answer = choose(KERNEL, problem(), CARD, [result for _, result in reversed(ladder[step:])])
        assert (answer.match, answer.result, answer.config) == (match, result, result.config)
    answer = choose(KERNEL, problem(), CARD, [])
    assert (answer.match, answer.result, answer.config) == ("default", None, Space(KERNEL, problem(), CARD).default())


def test_a_winner_beyond_one_doubling_answers_only_for_a_kernel_with_no_default(monkeypatch):
    far = stored(m=1025)
    assert choose(KERNEL, problem(), CARD, [far]).match == "default"
    monkeypatch.setattr(Matmul, "default", lambda *_: None)
    assert choose(KERNEL, problem(), CARD, [far]).result == far


def test_an_opaque_kernel_follows_the_same_order_within_its_own_problem():
    def opaque(*, n=1, **options):
        return stored(**options).model_copy(update={"kernel": "triton:a.b", "problem": {"n": n}})

    def answered(results, *caller):
        answer = best_of(OpaqueQuery("triton:a.b", {"n": 1}, CARD, *caller), results)
        return answer.match, answer.result

    old, new, other = opaque(digest="a"), opaque(digest="b", day=2), opaque(n=2, day=3)
    assert answered([old, new, other]) == ("exact", new)
    assert answered([old, new, other], None, ["a"]) == ("exact", old)
    assert answered([old, new, other], "9.9") == ("stale", new)
    assert answered([other]) == ("default", None)


def test_stale_is_relative_to_the_caller():
    ours, theirs = stored(), stored(made_by="9.9.0", digest="theirs")
    answer = choose(KERNEL, problem(), CARD, [ours, theirs], triton="9.9.0", fingerprints=["theirs"])
    assert (answer.match, answer.result) == ("exact", theirs)
    assert choose(KERNEL, problem(), CARD, [ours], triton="9.9.0").match == "stale"


def test_a_shipped_result_loses_a_tie_and_otherwise_the_newest_wins():
    old, new, shipped = stored(source="imported"), stored(source="imported", day=2), stored(source="shipped", day=3)
    assert choose(KERNEL, problem(), CARD, [shipped, old]).result == old
    assert choose(KERNEL, problem(), CARD, [old, new, shipped]).result == new


@pytest.mark.parametrize(
    "change",
    [
        {"problem": problem_fields(problem(dtype="fp16"))},
        {"problem": problem_fields(problem(layout="nn"))},
        {"problem": {"m": 512, "n": 512, "k": 512, "removed": 1}},
        {"device": "cpu-interpreter"},
        {"kernel": "other"},
        {"eligible": False},
        {"config": {"block_m": 7}},
    ],
)
def test_what_never_answers(change):
    assert choose(KERNEL, problem(), CARD, [stored().model_copy(update=change)]).match == "default"


def test_a_devices_name_matches_in_any_case():
    assert choose(KERNEL, problem(), CARD, [stored().model_copy(update={"device": "test_card"})]).match == "exact"


def test_tma_tuned_at_an_aligned_size_is_not_offered_for_one_that_is_not():
    tma, far = stored({"loads": "tma"}), stored(k=1000)
    assert choose(KERNEL, problem(k=504), CARD, [tma, far]).result == tma
    assert choose(KERNEL, problem(k=511), CARD, [tma, far]).result == far


def test_a_config_is_not_offered_to_a_device_that_lacks_its_shared_memory():
    hungry = stored({"loads": "pointer", "block_m": 128, "block_n": 128, "block_k": 64, "num_stages": 5})
    assert choose(KERNEL, problem(), CARD, [hungry]).match == "exact"
    assert choose(KERNEL, problem(), CARD.model_copy(update={"target": "sm_86"}), [hungry]).match == "default"


@pytest.mark.parametrize("seed", range(20))
def test_an_answer_is_legal_honest_and_independent_of_the_results_order(seed):
    chance = random.Random(seed)
    device = CARD.model_copy(update={"target": chance.choice(["sm_90", "sm_86", "gfx942"])})

    def some_fields():
        return {"k": chance.choice([64, 511, 512, 4096]), "dtype": chance.choice(["bf16", "fp32"])}

    results = []
    for day in range(1, 25):
        result = stored(device=device, day=day, made_by=chance.choice([triton.__version__, "2.0.0"]), **some_fields())
        part = chance.choice(Space(KERNEL, problem(), device).parts)
        result.config = {name: chance.choice(values) for name, values in part.items()}
        results.append(result)
    asked = problem(**some_fields())
    answer = choose(KERNEL, asked, device, results)
    assert KERNEL.rejects(asked, answer.config, device) is None
    assert answer == choose(KERNEL, asked, device, chance.sample(results, len(results)))
    if answer.result:
        assert family_key(parse_problem(KERNEL, answer.result.problem)) == family_key(asked)
        fresh, same = answer.result.provenance.triton == triton.__version__, answer.result.problem == answer.problem
        assert answer.match == ("stale" if not fresh else "exact" if same else "nearest")
