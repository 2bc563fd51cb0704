"""Fits the rates of the portable attention's estimate to recorded times, and scores the choices that it makes.

`attention_times.jsonl.gz` has the times of several configs and splits of each problem, from an H100 or an H200.
Every fourth problem is held out.
"""

import argparse
import gzip
import json
import statistics
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from warptune import Device
from warptune.kernels.attention.portable.estimate import RATES, Rates, parts
from warptune.kernels.attention.problem import AttentionProblem

# A card, a problem, and its trials: a config, its splits and its microseconds.
Record = tuple[Device, AttentionProblem, list[tuple[dict, int, float]]]


def errors(record: Record, rates: Rates) -> np.ndarray:
    device, problem, trials = record
    return np.log(
        [sum(parts(problem, config, device, splits, rates).values()) * 1e6 / us for config, splits, us in trials]
    )


def fit(records: list[Record]) -> Rates:
    def residuals(logs: np.ndarray) -> np.ndarray:
        rates = Rates(*np.exp(logs).tolist())
        return np.concatenate([0.05 * (logs - np.log(RATES)), *(errors(record, rates) for record in records)])

    logs = least_squares(residuals, np.log(RATES), loss="soft_l1", f_scale=0.05, max_nfev=15).x
    return Rates(*(float(f"{rate:.3g}") for rate in np.exp(logs)))


def score(records: list[Record], rates: Rates) -> str:
    """The speed of the estimate's choice, as a fraction of the best recorded, and its typical error."""
    shares, misses = [], []
    for record in records:
        times, error = np.array([trial[2] for trial in record[2]]), errors(record, rates)
        shares.append(times.min() / times[np.argmin(times * np.exp(error))])
        misses += np.abs(error).tolist()
    choice = f"{statistics.geometric_mean(shares):.3f}, worst {min(shares):.2f}, on {len(shares)} problems"
    return f"{choice}; median error {statistics.median(misses):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="print new rates, starting from today's")
    with gzip.open(Path(__file__).with_name("attention_times.jsonl.gz"), "rt") as file:
        records = [
            (Device(name=card, target="sm_90", sm_count=132), AttentionProblem(**fields), trials)
            for card, fields, trials in map(json.loads, file)
        ]
    seen = [record for number, record in enumerate(records) if number % 4]
    rates = fit(seen) if parser.parse_args().fit else RATES
    print(rates, f"Fitted on: {score(seen, rates)}", f"Held out: {score(records[::4], rates)}", sep="\n")


if __name__ == "__main__":
    main()
