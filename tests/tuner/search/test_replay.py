"""The search on recorded spaces: made-up ones, whose best config is known."""

import gzip
import itertools
import json
import random
import statistics
import subprocess
import sys

import pytest

from warptune import InvalidInput
from warptune.tuner.search.replay import RecordedSpace, SearchReplay, read_recorded
from warptune.tuner.task import Observation

VALUES = range(7)


def bowl(centre, size=1):
    """Slower with the distance from `centre`. One corner has no rows, and another fails."""
    observations = []
    for point in itertools.product(VALUES, repeat=4):
        config = dict(zip("abcd", point, strict=True))
        time_us = 10 + sum((value - best) ** 2 for value, best in zip(point, centre, strict=True))
        if point[0] + point[1] == 12:
            observations.append(Observation(config=config, status="out_of_resources"))
        elif point[2] + point[3] > 0:
            observations.append(Observation(config=config, status="ok", time_us=time_us))
    return RecordedSpace({"size 0": size}, observations)


def mean_fraction(replay, trials):
    return statistics.fmean(replay.run(trials, seed).fraction_of_best for seed in range(4))


def test_the_nearest_sizes_winner_comes_first_after_the_default():
    far, near = bowl((6, 0, 1, 1), size=1), bowl((2, 2, 4, 1), size=64)
    tried = SearchReplay(bowl((3, 2, 4, 1), size=128), [far, near]).run(3, seed=0).tried
    assert [list(seen.config.values()) for seen in tried[1:]] == [[2, 2, 4, 1], [6, 0, 1, 1]]


def test_history_from_a_neighbouring_problem_saves_trials():
    target = bowl((3, 2, 4, 1))
    assert mean_fraction(SearchReplay(target, [bowl((2, 2, 4, 1))]), 6) > 0.9 > mean_fraction(SearchReplay(target), 6)


def test_misleading_history_does_not_trap_the_search():
    assert mean_fraction(SearchReplay(bowl((5, 5, 1, 1)), [bowl((0, 0, 6, 6))]), 60) == 1


def test_a_few_trials_of_each_earlier_problem_are_enough():
    """No source tried the best config, but together they show where it lies."""
    centre = (3, 2, 4, 1)

    def sampled(seed):
        far = [seen for seen in bowl(centre).observations if (seen.time_us or 99) > 13]
        return RecordedSpace({"size 0": 1}, random.Random(seed).sample(far, 40))

    assert mean_fraction(SearchReplay(bowl(centre), [sampled(seed) for seed in range(3)]), 8) > 0.95


def test_with_no_budget_the_search_stops_after_it_has_found_the_best():
    runs = [SearchReplay(bowl((3, 2, 4, 1))).run(None, seed) for seed in range(3)]
    assert all(run.fraction_of_best == 1 and len(run.tried) < 80 for run in runs)


def test_history_of_another_kernel_is_ignored():
    foreign = RecordedSpace({}, [Observation(config={"other": 1}, status="ok", time_us=1)])
    assert SearchReplay(bowl((1, 1, 1, 1)), [foreign]).run(10, 0) == SearchReplay(bowl((1, 1, 1, 1))).run(10, 0)


def test_the_times_of_untried_configs_change_nothing():
    target, history = bowl((3, 2, 4, 1)), [bowl((2, 2, 4, 1))]
    tried = SearchReplay(target, history).run(20, seed=1).tried
    others = [seen if seen in tried else seen.model_copy(update={"time_us": 1.0}) for seen in target.observations]
    assert SearchReplay(RecordedSpace(target.sizes, others[::-1]), history).run(20, seed=1).tried == tried


def test_a_small_space_is_tried_once_and_whole():
    rows = [Observation(config={"a": a}, status="ok", time_us=a) for a in (1, 2, 3)]
    run = SearchReplay(RecordedSpace({}, rows), [RecordedSpace({}, rows[:1])]).run(10, 0)
    assert sorted(seen.config["a"] for seen in run.tried) == [1, 2, 3]


@pytest.mark.parametrize("sampler", ["auto", "tpe", "random", "grid"])
def test_a_few_rows_of_a_vast_space_are_all_found(sampler):
    rng = random.Random(0)
    configs = [{name: rng.randrange(1, 100) for name in "abcdefgh"} for _ in range(14)]
    rows = [Observation(config=config, status="ok", time_us=config["a"]) for config in configs]
    run = SearchReplay(RecordedSpace({}, rows)).run(20, 0, sampler)
    assert (len(run.tried), run.fraction_of_best) == (len(rows), 1)


def test_of_two_rows_for_one_config_the_later_counts():
    rows = [Observation(config={"a": a}, status="ok", time_us=time_us) for a, time_us in [(1, 1), (1, 5), (2, 3)]]
    assert SearchReplay(RecordedSpace({}, rows)).run(5, 0).fraction_of_best == 1


def test_a_value_past_any_float_is_text(tmp_path):
    (path := tmp_path / "space.csv").write_text(f"a,status,time_us\n1,ok,3\n2,ok,2\n{'9' * 400},ok,1\n")
    assert SearchReplay(read_recorded(path)).run(3, 0).fraction_of_best == 1


CLEAN = "implementation,block,tma,status,compile_s,time_us\nx,16,true,ok,0.1,2.5\ny,32,,timeout,,\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        gzip.compress(CLEAN.encode()),
        CLEAN.replace(",", ";").replace("\n", "\r\n\r\n").replace("true", "TRUE").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("status", "Status").encode("utf-16"),
    ],
    ids=["clean", "gzip", "spreadsheet", "utf-16"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (path := tmp_path / "kernel_16x32.csv").write_bytes(content)
    assert read_recorded(path) == RecordedSpace(
        {"size 0": 16, "size 1": 32},
        [
            Observation(
                config={"implementation": "x", "block": 16, "tma": True}, status="ok", time_us=2.5, compile_s=0.1
            ),
            Observation(config={"implementation": "y", "block": 32}, status="timeout"),
        ],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "needs a header"),
        (b"a,status,time_us\n1,ok,fast\n", "line 2: time_us must be a positive number"),
        (b"a,a,status,time_us\n1,2,ok,3\n", "the column 'a' is there twice"),
        (b"a,status,time_us\n1,ok\n", "line 2: it has 2 cells"),
        (b"a,status,time_us\n1,okay,3\n", "Did you mean 'ok'"),
        (b"a,status,time_us\n1,wrong,\n", "no config with the status ok"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, message):
    (path := tmp_path / "space.csv").write_bytes(content)
    with pytest.raises(InvalidInput, match=message):
        read_recorded(path)


def test_the_command_prints_each_run(tmp_path):
    (path := tmp_path / "space.csv").write_text(CLEAN)
    command = [
        sys.executable,
        "-m",
        "warptune.cli",
        "replay",
        path,
        "--trials=5",
        "--seeds=2",
        f"--history={path}",
        "--sampler=grid",
    ]
    runs = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=True).stdout)["runs"]
    configs = [{"implementation": "x", "block": 16, "tma": True}, {"implementation": "y", "block": 32}]
    assert runs == [{"seed": seed, "configs": configs, "fraction_of_best": 1.0} for seed in (0, 1)]
