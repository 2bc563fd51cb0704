"""Lookups for a kernel with a cost model, and the model's calibration."""

import math
import random
import statistics
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest
import triton
from support.cases.stored import CARD, OTHER_CARD, result_for
from support.kernels import estimated
from support.kernels.estimated import BLOCKS, TRUE_WEIGHTS, Estimated, seconds
from support.services.scripted_pool import scripted

from warptune import Calibration, InvalidInput, Trial, WrongConfig
from warptune.kernels.core.estimates import model_digest
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import Space
from warptune.kernels.lookup.calibration import Evidence, fitted_weights, normal_equations, summarise
from warptune.kernels.lookup.query import Query
from warptune.kernels.lookup.rank import best, choose
from warptune.kernels.lookup.store import MemoryStore
from warptune.service.operations import Operations
from warptune.tuner.process.worker import Worker
from warptune.tuner.search.study import Search
from warptune.tuner.task import Task

KERNEL = Estimated()
FILE = str(Path(estimated.__file__))


def stored(n, block, kernel=KERNEL, **fields):
    config = {"block": block}
    origin = {"triton": triton.__version__, "fingerprint": fingerprint(kernel, kernel.Problem(n=n), config)}
    return result_for({"n": n}, config, kernel=kernel.name, **origin | fields)


def tuned(n, kernel=KERNEL, **fields):
    """As if every config had been timed, with 1% of noise."""
    problem, chance = kernel.Problem(n=n), random.Random(n)
    times = {b: 1e6 * seconds(kernel, problem, {"block": b}, TRUE_WEIGHTS) * chance.gauss(1, 0.01) for b in BLOCKS}
    trials = [Trial(problem={"n": n}, config={"block": b}, status="ok", time_us=us) for b, us in times.items()]
    calibration = summarise(Space(kernel, problem, CARD), trials)
    return stored(n, min(times, key=times.get), kernel, calibration=calibration, **fields)


def answered(n, results, kernel=KERNEL):
    answer = choose(kernel, kernel.Problem(n=n), CARD, results)
    assert (answer.result is None) == (answer.match == "default")
    return answer.match, answer.config["block"]


def test_a_neighbour_answers_only_if_it_is_expected_to_be_as_fast_as_the_default():
    assert answered(1024, []) == ("default", 32)
    assert answered(1024, [stored(1000, 512)]) == ("default", 32)
    assert answered(1024, [stored(1000, 512), stored(900, 32)]) == ("nearest", 32)
    assert answered(1024, [stored(900, 32, triton="2.0")]) == ("stale", 32)
    assert answered(1024, [stored(500, 32)]) == ("default", 32)


def test_a_measurement_of_this_problem_with_this_code_beats_any_estimate():
    assert answered(1024, [stored(1024, 512), stored(1000, 32)]) == ("exact", 512)
    assert answered(1024, [stored(1024, 512, triton="2.0"), stored(1000, 32)]) == ("stale", 512)
    assert answered(1024, [stored(1024, 512, fingerprint="other code")]) == ("default", 32)
    assert answered(1024, [stored(1024, 32, fingerprint="other code"), stored(1000, 32)]) == ("stale", 32)


def test_a_candidate_without_an_estimate_beats_none_that_has_one():
    class Partial(Estimated):
        def estimate(self, problem, config, device):
            return 1.0 if config["block"] == self.known else None

    kernel = Partial()
    for kernel.known, expected in (16, ("default", 16)), (4, ("nearest", 4)), (None, ("nearest", 512)):
        assert answered(1024, [stored(1000, 512, kernel), stored(900, 4, kernel)], kernel) == expected


@pytest.mark.parametrize(
    "value", [0, -1.0, math.nan, math.inf, {}, {"a": 2, "b": -1}, {"a": 1, "b": math.nan}, "x", []]
)
def test_an_estimate_that_is_no_time_is_an_error(value):
    class Broken(Estimated):
        def estimate(self, problem, config, device):
            return value

    with pytest.raises(InvalidInput, match=r"estimated\.estimate failed"):
        answered(8, [], Broken())


def test_tuning_some_sizes_improves_those_far_away():
    results = [tuned(20), tuned(50), tuned(90)]
    for n in 400, 1500, 6000:
        fastest = min(BLOCKS, key=lambda block: seconds(KERNEL, KERNEL.Problem(n=n), {"block": block}, TRUE_WEIGHTS))
        assert answered(n, [])[1] != fastest
        assert answered(n, results) == ("default", fastest)


def test_a_calibration_holds_only_for_its_device_its_kernel_code_and_its_estimate():
    class Revised(Estimated):
        def estimate(self, problem, config, device):
            return super().estimate(problem, config, device) | {"fixed": 0.0}

    assert answered(1500, [tuned(50)])[1] == answered(1500, [tuned(50, triton="2.0")])[1] == 128
    assert answered(1500, [tuned(50, device=OTHER_CARD)])[1] == 32
    assert answered(1500, [tuned(50, fingerprint="other code")])[1] == 32
    assert answered(1500, [tuned(50)], Revised())[1] == 32
    assert answered(1500, [tuned(50, Revised())], Revised())[1] == 128


def test_editing_only_the_estimate_discards_its_calibration_and_leaves_results_fresh(tmp_path):
    # An estimate that the file's other code names counts as the kernel's code.
    source, kernels = Path(FILE).read_text().partition("def seconds")[0], []
    for number, text in enumerate(
        [source, f"# A comment.\n{source}", source.replace("1e-6 * config", "2e-6 * config")]
    ):
        (file := tmp_path / f"version{number}.py").write_text(text)
        kernels.append(Registry([str(file)]).get("estimated"))
    first, commented, edited = map(model_digest, kernels)
    assert first == commented != edited
    assert len({fingerprint(kernel, kernel.Problem(n=8), {"block": 4}) for kernel in kernels}) == 1


def test_a_config_that_was_found_wrong_is_no_candidate():
    problem, config = KERNEL.Problem(n=1100), {"block": 32}
    origin = {"triton": triton.__version__, "fingerprint": fingerprint(KERNEL, problem, config)}
    where = {"kernel": "estimated", "problem": {"n": 1100}, "device": CARD.name, "target": CARD.target}
    wrong = WrongConfig(config=config, detail="it is", found_at=datetime.now(UTC), **origin, **where)
    query = Query(KERNEL, problem, CARD)
    assert best(query, [MemoryStore(query, lambda: [stored(1000, 32)], lambda: [wrong])]).config == {"block": 64}


@pytest.mark.parametrize("seed", range(5))
def test_the_times_are_predicted_to_the_noise_despite_each_problems_scale_and_outliers(seed):
    chance = random.Random(seed)
    truth = {name: math.exp(chance.uniform(-1.5, 1.5)) for name in "abcd"}
    evidence = []
    for number in range(12):
        scale, trials = math.exp(chance.uniform(-5, 5)), []
        for _ in range(30):
            parts = {name: chance.uniform(0.1, 1) for name in truth}
            noise = chance.uniform(1.5, 20) if chance.random() < 0.15 else chance.gauss(1, 0.02)
            trials.append((parts, scale * noise * sum(parts[name] * truth[name] for name in truth)))
        evidence.append(Evidence(0, (number,), normal_equations("model", trials).model_dump_json()))
    weights = fitted_weights("model", evidence)
    unseen = [{name: chance.uniform(0.1, 1) for name in truth} for _ in range(100)]

    def error(weights):
        """Of the times, as a part that hardly counts stays near a weight of 1."""
        pairs = ([sum(parts[name] * each[name] for name in truth) for each in (weights, truth)] for parts in unseen)
        return statistics.stdev(math.log(ours / true) for ours, true in pairs)

    assert error(weights) < 0.025 < 0.05 < error(dict.fromkeys(truth, 1))
    assert fitted_weights("model", evidence[::-1] + evidence[:5]) == weights


@pytest.mark.parametrize(
    "fields",
    [
        {"parts": [], "gram": [], "moments": []},
        {"parts": ["padding", "padding"], "gram": [1, 1, 1], "moments": [1, 1]},
        {"parts": ["padding"], "gram": [1, 1], "moments": [1]},
        {"parts": ["launches", "padding"], "gram": [-0.05, 1e4, -1e4], "moments": [1e4, -1e4]},
    ],
)
def test_a_published_calibration_cannot_break_a_lookup(fields):
    result = stored(50, 32, calibration=Calibration(model=model_digest(KERNEL), **fields))
    assert answered(1500, [result])[1] in BLOCKS


def test_the_service_and_a_program_agree_as_results_arrive_and_are_replaced(database_url):
    with Operations(database_url, [FILE]) as operations:
        kernel, blocks = operations.catalog.get("estimated"), []
        for result in stored(50, 4, kernel), tuned(50, kernel, day=1), stored(50, 4, kernel, day=2), tuned(999, kernel):
            operations.publish(result)
            winners = list(operations.results(winners=True))
            for n in 1500, 70, 6400:
                query = Query(kernel, kernel.Problem(n=n), CARD)
                served = operations.best("estimated", {"n": n}, device=CARD.name)
                twice = [MemoryStore(query, winners.copy) for _ in range(2)]
                assert served.model_copy(update={"devices_with_results": []}) == best(query, twice)
                blocks.append(served.config["block"])
        assert blocks[::3] == [32, 128, 32, 128]


def test_the_search_starts_in_the_calibrated_order(database_url):
    with scripted(database_url, kernels=[FILE]) as (operations, pool):
        kernel = operations.catalog.get("estimated")
        operations.publish(tuned(50, kernel))
        operations.tune("estimated", [{"n": 1500}], device=CARD.name)
        task = pool.next().task.model_copy(update={"history": []})
    space = Space(kernel, kernel.Problem(n=1500), CARD)

    def first(task):
        search = Search(space, task)
        return [search.ask()["block"] for _ in range(4)]

    assert first(task) == [128, 32, 64, 256]
    assert first(task.model_copy(update={"weights": {}})) == [128, 32, 64, 16]


def test_a_tuned_result_carries_its_calibration():
    with closing(Worker([FILE])) as worker:
        *_, result = worker.run(Task(kernel="estimated", problem={"n": 100}, trials=4))
    assert (result.calibration.parts, result.calibration.model) == (["launches", "padding"], model_digest(KERNEL))
