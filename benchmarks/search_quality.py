"""Scores the search on recorded spaces: the mean fraction of the best config's speed after so many trials.

python benchmarks/search_quality.py benchmarks/spaces/*.csv.gz

With several files, each is also searched with the others as its history.
"""

import os

from warptune.tuner.process.platform import SINGLE_THREADED

os.environ.update(SINGLE_THREADED)

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import get_args

from warptune.records import Sampler
from warptune.tuner.search.replay import RecordedSpace, ReplayRun, SearchReplay, read_recorded

MARKS = (8, 16, 32, 64)
HISTORY_TRIALS = 64
# The searches that make the history must not share their random draws with the run that uses it.
HISTORY_SEEDS_FROM = 1000


def report(title: str, names: Sequence[str], runs_of: Callable[[int], list[ReplayRun]], marks: Sequence[int]) -> None:
    started = time.process_time()
    runs = [runs_of(place) for place in range(len(names))]
    every = [run for group in runs for run in group]
    cost_ms = (time.process_time() - started) * 1e3 / sum(len(run.tried) for run in every)
    print(f"\n{title}: {cost_ms:.0f} ms for each trial")
    print(f"{'':32}", *(f"{mark:>6}" for mark in marks), f"{'end':>6}{'worst':>7}{'trials':>7}")
    for name, group in [*zip(names, runs, strict=True), ("all", every)]:
        means = [fmean(run.fraction_after(mark) for run in group) for mark in marks]
        ends = [run.fraction_of_best for run in group]
        figures = (f"{figure:6.3f}" for figure in (*means, fmean(ends), min(ends)))
        print(f"{name:32}", *figures, f"{fmean(len(run.tried) for run in group):6.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("spaces", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--sampler", choices=get_args(Sampler), default="auto")
    parser.add_argument("--trials", type=int, help="for each run. Default: as a job with no budget")
    options = parser.parse_args()
    spaces, names = list(map(read_recorded, options.spaces)), [path.name for path in options.spaces]
    seeds, alone = range(options.seeds), list(map(SearchReplay, spaces))
    marks = [mark for mark in MARKS if mark < (options.trials or 256)]

    def runs(replay: SearchReplay, seeds: Sequence[int]) -> list[ReplayRun]:
        return [replay.run(options.trials, seed, options.sampler) for seed in seeds]

    def with_history(place: int, history: list[RecordedSpace], seeds: Sequence[int]) -> list[ReplayRun]:
        return runs(SearchReplay(spaces[place], history[:place] + history[place + 1 :]), seeds)

    def searched(seed: int) -> list[RecordedSpace]:
        tried = [replay.run(HISTORY_TRIALS, HISTORY_SEEDS_FROM + seed).tried for replay in alone]
        return [RecordedSpace(space.sizes, seen) for space, seen in zip(spaces, tried, strict=True)]

    report("No history", names, lambda place: runs(alone[place], seeds), marks)
    if len(spaces) > 1 and options.sampler == "auto":
        report("The others whole", names, lambda place: with_history(place, spaces, seeds), marks)
        history = [searched(seed) for seed in seeds]
        title = f"{HISTORY_TRIALS} trials of each of the others"
        report(title, names, lambda place: [with_history(place, history[seed], [seed])[0] for seed in seeds], marks)


if __name__ == "__main__":
    main()
