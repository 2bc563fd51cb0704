"""Time spent against speed reached: warptune, `triton.autotune` and Inductor's max-autotune on the same problems.

Each starts in a new process with empty caches, and its start counts. The plot needs matplotlib.

python benchmarks/peers.py --plot docs/peers.svg
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tuning_time import empty_caches, ratios, warptune

SIZES = [(16, 4096, 4096), (128, 4096, 4096), (4096, 4096, 4096)]


class Outcome(NamedTuple):
    tuner: str
    setting: str
    seconds: float
    ratios: list[float]


def ours(setting: str) -> Outcome:
    with empty_caches() as folder:
        Path(folder, "problems.json").write_text(json.dumps([dict(zip("mnk", sizes, strict=True)) for sizes in SIZES]))
        common, started = ("matmul", f"--problems={folder}/problems.json", f"--db=sqlite:///{folder}/db"), time.time()
        warptune("tune", *common, *setting.split())
        seconds = time.time() - started
        return Outcome("warptune", setting or "no budget", seconds, ratios(warptune("bench", *common).results))


def peer(tuner: str, setting: str) -> Outcome:
    with empty_caches():
        command, started = [sys.executable, Path(__file__).with_name("peer_tuners.py"), tuner], time.time()
        run = subprocess.run([*command, json.dumps(SIZES)], stdout=subprocess.PIPE, text=True, check=True)
    reply = json.loads(run.stdout.splitlines()[-1])
    return Outcome(tuner, setting, reply["tuned_at"] - started, reply["ratios"])


def plot(outcomes: list[Outcome], file: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="grey", linestyle=":", label="cuBLAS")
    for tuner in dict.fromkeys(outcome.tuner for outcome in outcomes):
        own = sorted((outcome for outcome in outcomes if outcome.tuner == tuner), key=lambda outcome: outcome.seconds)
        points = [(outcome.seconds, statistics.geometric_mean(outcome.ratios)) for outcome in own]
        axes.plot(*zip(*points, strict=True), "o-", label=tuner)
        for place, (outcome, point) in enumerate(zip(own, points, strict=True)):
            axes.annotate(outcome.setting, point, (0, -14 if place % 2 else 7), textcoords="offset points", ha="center")
    axes.margins(0.15)
    axes.set(xlabel="Seconds to tune all problems, from a cold start", ylabel="Speed against cuBLAS", xlim=0)
    axes.legend(loc="lower left")
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    options = parser.parse_args()

    outcomes = []
    for contest, *arguments in (
        (ours, "--trials 4"),
        (ours, "--seconds 3"),
        (peer, "Inductor", "max-autotune"),
        (peer, "triton.autotune", "72 configs"),
    ):
        outcomes.append(outcome := contest(*arguments))
        figures = statistics.geometric_mean(outcome.ratios), *outcome.ratios
        print(f"| {outcome.tuner}, {outcome.setting} | {outcome.seconds:.0f} s |", *(f"{x:.2f} |" for x in figures))
    if options.plot:
        plot(outcomes, options.plot)


if __name__ == "__main__":
    main()
