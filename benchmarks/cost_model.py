"""Fits the rates of the Hopper matmuls' cost model to recorded times, and scores the choices that it makes.

`tilings.csv.gz` has the times of many tilings of each problem, from an H100 and an H200. Every fourth problem is
held out.
"""

import argparse
import csv
import gzip
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from warptune import Device
from warptune.kernels.common.cost_model import RATES, Candidate, CostModel, Product, Rates

DEVICES = {card: Device(name=card, target="sm_90", sm_count=132) for card in ("H100", "H200")}
FITTED = 16  # of each problem's tilings: the fastest, and as many that the model thinks are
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

    def errors(logs: np.ndarray) -> np.ndarray:
        rates, found = Rates(*np.exp(logs).tolist()), [0.05 * (logs - np.log(start))]
        for case, candidates in near.items():
            model, own = model_of(case, rates), times[case]
            error = np.log([model.total(each) / 1755 / own[each] for each in candidates])
            found.append(error - 0.7 * error.mean())
        return np.concatenate(found)

    logs = least_squares(errors, np.log(start), loss="soft_l1", f_scale=0.05, max_nfev=20).x
    return Rates(*(float(f"{rate:.3g}") for rate in np.exp(logs)))


def score(times: Times, rates: Rates) -> str:
    """The speed of the model's choice, as a fraction of the best recorded."""
    shares = [min(own.values()) / own[min(own, key=model_of(case, rates).total)] for case, own in times.items()]
    return f"{statistics.geometric_mean(shares):.3f}, worst {min(shares):.2f}, on {len(shares)} problems"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="print new rates, starting from today's")
    parser.add_argument("--times", type=Path, default=Path(__file__).with_name("tilings.csv.gz"))
    arguments = parser.parse_args()
    times = read(arguments.times)
    held_out = dict(list(times.items())[::4])
    seen = {case: own for case, own in times.items() if case not in held_out}
    rates = fit(seen, RATES) if arguments.fit else RATES
    print(rates, f"Fitted on: {score(seen, rates)}", f"Held out: {score(held_out, rates)}", sep="\n")


if __name__ == "__main__":
    main()
