"""Fits the rates of the Hopper matmuls' cost model to recorded times, and scores the choices that it makes.

`tilings.csv.gz` has the times of many tilings of each problem, from an H100 and an H200. Every fourth problem is
held out. `--lookups` instead times the lookups that ask the model: those of sizes that have no result.
"""

import argparse
import csv
import gzip
import os
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import astuple
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from warptune import Device
from warptune._shipped import shipped_jobs
from warptune.kernels.common.cost_model import RATES, Candidate, CostModel, Product, Rates
from warptune.kernels.models.public import PROJECTIONS
from warptune.runtime.lookup.resolver import Configs, registry

DEVICES = {card: Device(name=card, target="sm_90", sm_count=132) for card in ("H100", "H200")}
FITTED = 16  # of each problem's tilings: the fastest, and as many that the model thinks are
LOOKUPS, BATCH = 4000, 100
Times = dict[tuple[Product, str], dict[Candidate, float]]


def read(path: Path) -> Times:
    times: Times = defaultdict(dict)
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            product = Product(*(int(row[name]) for name in Product._fields))
            candidate = Candidate(*(int(row[name]) for name in Candidate._fields[:-1]), row["multicast"])
            times[product, row["card"]][candidate] = float(row["us"])
    return times


def model_of(case: tuple[Product, str], rates: Rates) -> CostModel:
    return CostModel(case[0], DEVICES[case[1]], rates)


def fit(times: Times, start: Rates) -> Rates:
    """Only the order within a problem matters to a choice, so most of each problem's mean error is forgiven."""
    near = {
        case: {
            *sorted(own, key=own.get)[:FITTED],
            *sorted(own, key=model_of(case, start).total)[:FITTED],
        }
        for case, own in times.items()
    }

    first = np.log(astuple(start))

    def errors(logs: np.ndarray) -> np.ndarray:
        rates, found = Rates(*np.exp(logs).tolist()), [0.05 * (logs - first)]
        for case, candidates in near.items():
            model, own = model_of(case, rates), times[case]
            error = np.log([model.total(each) / 1755 / own[each] for each in candidates])
            found.append(error - 0.7 * error.mean())
        return np.concatenate(found)

    logs = least_squares(errors, first, loss="soft_l1", f_scale=0.05, max_nfev=20).x
    return Rates(*(float(f"{rate:.3g}") for rate in np.exp(logs)))


def score(times: Times, rates: Rates) -> str:
    """The speed of the model's choice, as a fraction of the best recorded."""
    shares = [min(own.values()) / own[min(own, key=model_of(case, rates).total)] for case, own in times.items()]
    return f"{statistics.geometric_mean(shares):.3f}, worst {min(shares):.2f}, on {len(shares)} problems"


def time_lookups(device: Device) -> str:
    """As an op makes them at a size's first call, for Llama 3 8B's projections at drawn token counts.

    It is the median of the batches' means, so reading the sources, which the first lookup does, is left out.
    """
    kernel, configs = registry().get("matmul"), Configs()
    problems = [{"m": m, **shape} for m in range(1, 8193) for shape in PROJECTIONS["llama-3-8b"]]
    drawn, matches, means = random.Random(0).sample(problems, LOOKUPS), Counter(), []
    for start in range(0, LOOKUPS, BATCH):
        started = time.process_time()
        matches.update(configs.answer(kernel, fields, device)[1].match for fields in drawn[start : start + BATCH])
        means.append((time.process_time() - started) / BATCH)
    return f"{statistics.median(means) * 1e3:.2f} ms of CPU time each, {dict(matches)}"


def report_lookups() -> None:
    """A `stale` match means that the shipped results are of other code, and then no calibration is timed."""
    shipped = (result for files in shipped_jobs() for result in files.read_results())
    device = next((result.provenance.device for result in shipped if result.kernel == "matmul"), DEVICES["H200"])
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("WARPTUNE_SERVER", None)
        os.environ["WARPTUNE_DB"] = f"sqlite:///{folder}/none.db"
        print(f"{LOOKUPS:,} lookups for {device.name}, with the shipped results: {time_lookups(device)}")
        os.environ["WARPTUNE_SHIPPED"] = "none"
        print(f"Without them: {time_lookups(device)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="print new rates, starting from today's")
    parser.add_argument("--times", type=Path, default=Path(__file__).with_name("tilings.csv.gz"))
    parser.add_argument("--lookups", action="store_true", help="time lookups, with and without the shipped results")
    arguments = parser.parse_args()
    if arguments.lookups:
        report_lookups()
        return
    times = read(arguments.times)
    held_out = dict(list(times.items())[::4])
    seen = {case: own for case, own in times.items() if case not in held_out}
    rates = fit(seen, RATES) if arguments.fit else RATES
    print(rates, f"Fitted on: {score(seen, rates)}", f"Held out: {score(held_out, rates)}", sep="\n")


if __name__ == "__main__":
    main()
