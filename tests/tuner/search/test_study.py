"""Which configs the search proposes."""

import json
import math
import random
import statistics
from itertools import product
from operator import mul
from typing import get_args

import pytest
from support.kernels.tiny import Tiny

from warptune import Trial
from warptune.kernels.core.space import Space, config_key, configs_of
from warptune.kernels.core.targets import nominal_device
from warptune.records import Sampler
from warptune.tuner.search.study import Search
from warptune.tuner.task import Observation, Precedent, Task


def space_of(declared, only=None, rejects=lambda config: False, skips=lambda config: False):
    methods = {
        "space": lambda self, problem, device: declared,
        "rejects": lambda self, problem, config, device: rejects(config),
        "skips": lambda self, problem, config, device: skips(config),
    }
    return Space(type("Listed", (Tiny,), methods)(), Tiny.Problem(n=1), nominal_device("sm_90"), only)


def searched(space, time_of=lambda config: 1.0, most=math.inf, width=1, **options):
    """The trials, with `width` under way at a time. A time of None is a failure."""
    search, under_way, trials = Search(space, Task(kernel="tiny", problem={}, **{"trials": 10**5} | options)), [], []
    while len(trials) < most:
        while len(under_way) < width and (config := search.ask()) is not None:
            under_way.append(config)
        if not under_way:
            break
        time_us = time_of(config := under_way.pop(0))
        trials.append(Trial(problem={}, config=config, status="ok" if time_us else "wrong", time_us=time_us))
        search.tell(trials[-1])
    return trials


def keys(trials):
    return sorted(config_key(trial.config) for trial in trials)


@pytest.mark.parametrize(
    ("sampler", "seed"), [*product(["auto"], range(12)), *product(get_args(Sampler)[1:], range(3))]
)
def test_every_legal_config_is_proposed_exactly_once_even_across_a_restart(sampler, seed):
    rng = random.Random(seed)
    values = {"block": [16, 32, 64, 128], "mode": ["a", "b", None], "flag": [False, True]}
    parts = [
        {name: rng.sample(listed, rng.randint(1, len(listed))) for name, listed in values.items()}
        | rng.choice([{}, {}, {"extra": [1.5, 2.5]}])
        for _ in range(rng.randint(1, 3))
    ]
    every = sorted({config_key(config) for part in parts for config in configs_of(part)})
    legal = rng.sample(every, math.ceil(0.7 * len(every)))
    space = space_of(parts, rejects=lambda config: config_key(config) not in legal)
    options = {"time_of": lambda config: rng.choice([None, 1.0, 2.0, 9.0]), "width": rng.randint(1, 5)}
    earlier = [Observation(config=json.loads(key), status="ok", time_us=rng.uniform(1, 9)) for key in every[::2]]
    options |= {"sampler": sampler, "history": [Precedent(problem={}, device="d", observations=earlier)] * (seed % 3)}
    before = searched(space, most=rng.randint(0, 8), seed=seed, **options)
    assert keys(before + searched(space, resumed=before, seed=seed, **options)) == sorted(legal)


@pytest.mark.parametrize("declared", [{}, {"block": [4]}, [{"block": [4]}, {"block": [4]}]])
def test_a_space_of_one_config_has_one_trial(declared):
    assert len(searched(space_of(declared))) == 1


def test_only_bounds_the_search_and_what_it_inherits():
    history = [Precedent(problem={}, device="d", observations=[], winner={"a": 9})]
    trials = searched(space_of({"a": range(10)}, only={"a": [2, 3]}), incumbent={"a": 8}, history=history)
    assert [trial.config["a"] for trial in trials] == [2, 3]


def test_named_configs_go_first_then_the_incumbent_the_default_and_legal_earlier_winners():
    history = [Precedent(problem={}, device="d", observations=[], winner={"a": a}) for a in (13, 99, 5, 7)]
    space = space_of({"a": range(20)}, rejects=lambda config: config["a"] == 13)
    trials = searched(space, most=4, configs=[{"a": 9}], incumbent={"a": 5}, history=history)
    assert [trial.config["a"] for trial in trials] == [9, 5, 0, 7]


def test_skipped_configs_come_last():
    trials = searched(space_of({"a": range(20)}, skips=lambda config: config["a"] % 2))
    assert [trial.config["a"] % 2 for trial in trials] == [0] * 10 + [1] * 10


def test_the_search_learns_and_a_seed_repeats_it():
    """11 of these 32,768 configs are this near the best, so 50 random trials find one in one run of 60."""
    space, best = space_of(dict.fromkeys("abcde", range(8))), {"a": 5, "b": 2, "c": 6, "d": 3, "e": 4}

    def time_of(config):
        return 10 + sum((config[name] - best[name]) ** 2 for name in best)

    runs = [searched(space, time_of, most=50, seed=seed) for seed in (0, 1, 0)]
    assert all(min(trial.time_us for trial in run) <= 11 for run in runs)
    assert runs[0] == runs[2] != runs[1]


def test_the_grid_goes_in_order_and_tpe_learns():
    space = space_of({"a": range(40), "b": range(30)})
    grid = searched(space, most=4, sampler="grid")
    assert [tuple(trial.config.values()) for trial in grid] == [(0, 0), (0, 1), (0, 2), (0, 3)]

    def mean_miss(sampler):
        late = searched(space, lambda config: 1 + abs(config["a"] - 30), most=35, sampler=sampler)[15:]
        return statistics.fmean(trial.time_us for trial in late)

    assert mean_miss("tpe") < 0.7 * mean_miss("random")


@pytest.mark.parametrize("seed", range(3))
def test_with_no_history_the_first_trials_cover_each_parameters_values(seed):
    trials = searched(space_of(dict.fromkeys("abcd", range(6))), most=10, seed=seed)
    assert [{trial.config[name] for trial in trials} for name in "abcd"] == [set(range(6))] * 4


def test_a_space_too_large_to_list_is_searched():
    asked = []
    space = space_of(dict.fromkeys("abcdefghijkl", range(10)), rejects=lambda config: asked.append(config))
    trials = searched(space, lambda config: 1 + sum((value - 6) ** 2 for value in config.values()), most=40, width=8)
    assert min(trial.time_us for trial in trials[20:]) < min(trial.time_us for trial in trials[:12])
    assert len(asked) < 1000


def test_the_search_reaches_the_edge_of_the_configs_that_pass():
    """Speed grows towards a limit that half of the space breaks, and the best config is one of 100,000."""

    def time_of(config):
        return None if sum(config.values()) > 22 else 200 - sum(map(mul, config.values(), [9, 7, 5, 3, 1]))

    trials = searched(space_of(dict.fromkeys("abcde", range(10))), time_of, most=60)
    assert min(trials, key=lambda trial: trial.time_us or math.inf).config == {"a": 9, "b": 9, "c": 4, "d": 0, "e": 0}


def test_a_config_tried_on_this_device_goes_before_its_equal_that_was_not():
    def second(device, other_device):
        """The two sources are alike but for the value of `side` that each tried."""
        history = [
            Precedent(
                problem={},
                device=name,
                observations=[
                    Observation(config={"a": a, "side": side}, status="ok", time_us=10 - a) for a in range(8)
                ],
            )
            for side, name in (("left", device), ("right", other_device))
        ]
        space = space_of({"a": range(8), "side": ["none", "left", "right"]})
        return searched(space, lambda config: 10 - config["a"], most=2, history=history)[1].config["side"]

    here = nominal_device("sm_90").name
    assert (second(here, "other"), second("other", here)) == ("left", "right")


def test_with_no_budget_a_search_that_keeps_gaining_goes_on():
    space, times = space_of(dict.fromkeys("abcd", range(8))), (0.99**step for step in range(1000))
    assert len(searched(space, lambda config: next(times), most=110, trials=None)) == 110
    assert len(searched(space, lambda config: 1.0, most=110, trials=None)) < 110


def test_with_no_budget_a_search_is_not_content_before_a_named_config_has_had_its_trial():
    named = {"x": 7, "y": 7}
    search = Search(space_of({"x": range(40), "y": range(40)}), Task(kernel="tiny", problem={}, configs=[named]))
    assert search.ask() == named
    while (config := search.ask()) is not None:
        search.tell(Trial(problem={}, config=config, status="ok", time_us=1.0))
    assert not search.has_converged
    search.tell(Trial(problem={}, config=named, status="ok", time_us=1.0))
    assert search.has_converged


def test_a_search_with_many_trials_under_way_still_finds_the_best():
    space = space_of(dict.fromkeys("abcd", range(1, 13)))
    trials = searched(space, lambda config: 10 + sum((value - 4) ** 2 for value in config.values()), 120, width=18)
    assert len(set(keys(trials))) == 120
    assert min(trial.time_us for trial in trials) <= 11
