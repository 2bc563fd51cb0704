"""Kills workers, nodes and schedulers and restarts the database, each in mid-job, and checks that nothing is lost.

    tests/support/loopback_only .venv/bin/python benchmarks/soak.py --kills 100 --seed 0

It starts a Ray cluster and a PostgreSQL of its own, and needs no GPU. The seed chooses each fault, its victim and the
trial after which it strikes. The exit status is 1 at the first broken promise.
"""

import argparse
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.services.fleet import FAULTS, Fleet
from support.services.postgres import find_programs, running_postgres
from support.services.ray_cluster import three_nodes


def soak(fleet: Fleet, kills: int, seed: int, first: int) -> None:
    faults = [FAULTS[number % len(FAULTS)] for number in range(kills)]
    random.Random(seed).shuffle(faults)
    seconds = defaultdict(list)
    for number, fault in enumerate(faults[first - 1 :], first):
        began = time.monotonic()
        fleet.survive(fault, random.Random(f"{seed}/{number}"))
        seconds[fault].append(time.monotonic() - began)
        print(f"{number:4} {fault:18} {seconds[fault][-1]:5.1f} s", flush=True)
    trials = fleet.audit()
    for fault, times in sorted(seconds.items()):
        print(f"{fault}: {len(times)} times, median round {statistics.median(times):.1f} s")
    struck = sum(map(len, seconds.values()))
    print(f"{struck} kills, {len(fleet.acknowledged)} jobs, {trials} trials: all finished, none lost or doubled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=1, help="skip the rounds before this one, to repeat a late one")
    options = parser.parse_args()
    if not 1 <= options.first <= options.kills:
        parser.error("--first must lie between 1 and --kills")
    if (programs := find_programs()) is None:
        parser.error("it needs PostgreSQL's server programs, and initdb was not found")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or its servers would outlive it.
    with (
        tempfile.TemporaryDirectory() as folder,
        running_postgres(programs) as postgres,
        three_nodes() as cluster,
        Fleet(folder, cluster, postgres) as fleet,
    ):
        soak(fleet, options.kills, options.seed, options.first)


if __name__ == "__main__":
    main()
