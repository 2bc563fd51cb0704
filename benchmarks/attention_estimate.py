"""Fits the rates of an attention's estimate to recorded times, and scores the choices that it makes.

`attention_times.jsonl.gz` has the times of each problem's likeliest configs and splits, from an H100 or an H200.
Every fourth problem is held out.
"""

import argparse
import gzip
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from warptune import Device
from warptune.kernels.attention.hopper.estimate import RATES as HOPPER_RATES
from warptune.kernels.attention.hopper.estimate import estimate as of_hopper
from warptune.kernels.attention.portable.estimate import RATES as PORTABLE_RATES
from warptune.kernels.attention.portable.estimate import parts as of_portable
from warptune.kernels.attention.problem import AttentionProblem

RATES = {"hopper": HOPPER_RATES, "portable": PORTABLE_RATES}

# A card, a problem, and its trials: a config, its splits and its microseconds.
Record = tuple[Device, AttentionProblem, list[tuple[dict, int, float]]]


def errors(record: Record, rates: Any) -> np.ndarray:
    device, problem, trials = record

    def parts(config: dict, splits: int) -> dict[str, float]:
        if config["implementation"] == "hopper":
            return of_hopper(problem, config, device, rates)
        return of_portable(problem, config, device, splits, rates)

    return np.log([sum(parts(config, splits).values()) * 1e6 / us for config, splits, us in trials])


def fit(records: list[Record], start: Any) -> Any:
    def residuals(logs: np.ndarray) -> np.ndarray:
        rates = start._make(np.exp(logs).tolist())
        return np.concatenate([0.05 * (logs - np.log(start)), *(errors(record, rates) for record in records)])

    logs = least_squares(residuals, np.log(start), loss="soft_l1", f_scale=0.05, max_nfev=15).x
    return start._make(float(f"{rate:.3g}") for rate in np.exp(logs))


def score(records: list[Record], rates: Any) -> str:
    """The speed of the estimate's choice, as a fraction of the best recorded, and its typical error."""
    shares, misses = [], []
    for record in records:
        times, error = np.array([trial[2] for trial in record[2]]), errors(record, rates)
        if len(times) > 1:
            shares.append(times.min() / times[np.argmin(times * np.exp(error))])
        misses += np.abs(error).tolist()
    choice = f"{statistics.geometric_mean(shares):.3f}, worst {min(shares):.2f}, on {len(shares)} problems"
    return f"{choice}; median error {statistics.median(misses):.1%}"


def records_of(implementation: str) -> list[Record]:
    with gzip.open(Path(__file__).with_name("attention_times.jsonl.gz"), "rt") as file:
        return [
            (Device(name=card, target="sm_90", sm_count=132), AttentionProblem(**fields), trials)
            for card, fields, trials in map(json.loads, file)
            if trials[0][0]["implementation"] == implementation
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("implementation", choices=RATES)
    parser.add_argument("--fit", action="store_true", help="print new rates, starting from today's")
    options = parser.parse_args()
    records, rates = records_of(options.implementation), RATES[options.implementation]
    seen = [record for number, record in enumerate(records) if number % 4]
    rates = fit(seen, rates) if options.fit else rates
    print(rates, f"Fitted on: {score(seen, rates)}", f"Held out: {score(records[::4], rates)}", sep="\n")


if __name__ == "__main__":
    main()
