"""The final round. The device's times are scripted, as no real clock could put two configs within its noise."""

import itertools

import pytest
from support.kernels.tiny import Tiny

from warptune import Trial
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.tuner.measure.final_round import decide
from warptune.tuner.process.child import Failure
from warptune.tuner.task import Task, TaskFailed


class Numbered(Tiny):
    def space(self, problem, device):
        return {"block": range(1, 21)}

    def rejects(self, problem, config, device):
        return None


class ScriptedPool:
    """`times` is by block, or by a baseline's name. Those in `failing` fail once they have been timed.

    Those in `racy` fail only over many launches.
    """

    gpu, device = 0, nominal_device("sm_90")

    def __init__(self, times, noise=0.0, failing=(), racy=()):
        self.racy, self.repeated = racy, []
        self.times, self.failing, self.turns = times, failing, []
        self.noise = {name: itertools.cycle([1 - noise, 1, 1 + noise]) for name in times}

    def call(self, task, allowed_s, method, entrant=None, count=0):
        if method == "baseline_names":
            return [name for name in self.times if isinstance(name, str)]
        if method == "ceilings":
            return None
        if method == "disturbances":
            return ["the GPU was throttled by heat"]
        name = entrant if isinstance(entrant, str) else entrant["block"]
        if method == "verify" and name in self.failing and name in self.turns:
            raise Failure("wrong", "scripted")
        if method == "verify_repeatedly":
            self.repeated.append(name)
            if name in self.racy:
                raise Failure("wrong", "now and then")
        if method == "samples":
            self.turns.append(name)
        return [self.times[name] * next(self.noise[name]) for _ in range(count)]


def decided(pool, trial_times, incumbent=None, **options):
    if incumbent:
        options = {"incumbent": {"block": incumbent}, "incumbent_match": "exact"} | options
    task = Task(kernel="tiny", problem={"n": 1}, **options)
    trials = [Trial(problem={}, config={"block": b}, status="ok", time_us=time) for b, time in trial_times.items()]
    return decide(task, pool, Space(Numbered(), Tiny.Problem(n=1), pool.device, task.only), trials)


def test_the_final_round_and_not_a_lucky_trial_picks_the_winner_and_gives_its_time():
    pool = ScriptedPool({1: 300, 2: 110, 3: 108, 4: 106, 5: 104, 6: 100, "vendor": 90})
    result = decided(pool, {1: 280, 2: 80, 3: 81, 4: 82, 5: 83, 6: 84})
    assert (result.config, result.time_us, result.default_time_us) == ({"block": 6}, 100, 300)
    assert result.baselines == {"vendor": 90}
    assert set(pool.turns[-5:]) == set(pool.turns[-10:-5]) == {1, 4, 5, 6, "vendor"}


@pytest.mark.parametrize(
    ("challenger_us", "noise", "match", "winner"),
    [(99.8, 0, "exact", 3), (98, 0, "exact", 2), (98, 0.1, "exact", 3), (80, 0.1, "exact", 2), (99.8, 0, "stale", 2)],
)
def test_a_challenger_replaces_the_incumbent_only_by_more_than_the_noise(challenger_us, noise, match, winner):
    times = {2: challenger_us, 3: 100}
    result = decided(ScriptedPool(times, noise), times, incumbent=3, incumbent_match=match)
    assert (result.config, result.eligible) == ({"block": winner}, True)


@pytest.mark.parametrize(("time_us", "eligible"), [(150, False), (50, True)])
def test_a_restricted_search_reports_its_own_winner_which_serves_only_if_it_beats_the_incumbent(time_us, eligible):
    result = decided(ScriptedPool({2: time_us, 3: 100}), {2: time_us}, incumbent=3, only={"block": [2]})
    assert (result.config, result.eligible) == ({"block": 2}, eligible)


def test_finalists_and_baselines_that_fail_leave_and_the_next_config_wins():
    pool = ScriptedPool({2: 50, 3: 60, 4: 200, "broken": 1, "vendor": 90}, failing={2, 3, "broken"})
    result = decided(pool, {2: 50, 3: 60, 4: 200}, incumbent=3)
    assert (result.config, result.baselines, result.runners_up) == ({"block": 4}, {"vendor": 90}, [])
    assert (result.failed_baselines, len(result.notes)) == (["broken"], 3)


def test_those_who_lost_on_the_shortlist_enter_again_if_every_finalist_fails():
    pool = ScriptedPool({2: 100, 3: 101, 4: 102, 5: 103}, failing={2, 3, 4})
    shortlist_turns, call = 12, pool.call

    def failing_after_the_shortlist(*arguments):
        pool.failing = {2, 3, 4} if len(pool.turns) > shortlist_turns else ()
        return call(*arguments)

    pool.call = failing_after_the_shortlist
    assert decided(pool, pool.times).config == {"block": 5}


@pytest.mark.parametrize("incumbent", [None, 2])
def test_only_a_winner_is_launched_many_times_and_the_next_fastest_follows_one_that_fails(incumbent):
    pool = ScriptedPool({1: 300, 2: 50, 3: 51, 4: 100, 5: 101}, racy={2, 3})
    result = decided(pool, pool.times, incumbent)
    assert (result.config, pool.repeated) == ({"block": 4}, [2, 3, 4])
    assert {finalist.config["block"] for finalist in result.runners_up} == {1, 5}


def test_there_is_no_result_if_every_config_fails_again():
    with pytest.raises(TaskFailed, match="failed when run again"):
        decided(ScriptedPool({2: 50, "vendor": 90}, failing={2}), {2: 50})


def test_what_disturbed_the_final_round_is_kept_with_its_result():
    pool = ScriptedPool({1: 100})
    assert decided(pool, pool.times).provenance.disturbances == ["the GPU was throttled by heat"]
