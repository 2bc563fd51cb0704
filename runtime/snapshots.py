"""Pinning a program's configs, and building them before its first request."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import torch
import triton

from warptune.errors import InvalidInput
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.problems import parse_problem
from warptune.records import Answer, Device, Scalar, device_key
from warptune.runtime.lookup.resolver import Configs, configs, registry, use
from warptune.runtime.lookup.snapshot_file import Snapshot, read_snapshot, write_snapshot
from warptune.runtime.ops.launch_recorder import diverted_launches, load_only
from warptune.runtime.routing.route import forget_choices

Problems = Mapping[str, Iterable[Mapping[str, Scalar | range]]]
_MOST_PROBLEMS = 2**18


def save_snapshot(path: str | os.PathLike[str]) -> None:
    """Writes the config of every problem that this process has run, warmed up or pinned."""
    write_snapshot(Path(path), Snapshot(configs().answers(), configs().wrong_configs(), configs().choices()))


def load_snapshot(path: str | os.PathLike[str]) -> None:
    """From now on the ops take their configs from this file alone. `WARPTUNE_SNAPSHOT` does the same at the start."""
    use(Configs(read_snapshot(Path(path))))
    forget_choices()


def warmup(problems: Problems | None = None) -> list[Answer]:
    """Builds and loads, for the current GPU, the snapshot's configs and those of `problems`, given by kernel name.

    A size may be a `range`. It runs nothing and takes no memory for tensors. Returns what each problem will run.
    """
    from warptune.runtime.precompile import launch_without_data, precompile  # It imports every kernel.

    def load(answer: Answer) -> None:
        with diverted_launches(load_only):
            launch_without_data(answer, device)

    device = device_of(torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu"))
    ranges = lookups_of(problems or {}, device)
    lookups = list(chain(*ranges))
    if triton.knobs.runtime.interpret or device.target == "cpu":
        return [look_up().model_copy(deep=True) for look_up in lookups]
    if len(lookups) == 1:
        load(answer := lookups[0]())
        return [answer.model_copy(deep=True)]
    return precompile(ranges, device, load)


def lookups_of(problems: Problems, device: Device) -> list[list[Callable[[], Answer]]]:
    """A list for each entry of the snapshot and of `problems`. They read no source, so a forked child may call them."""
    pinned = [each for each in configs().snapshot or () if device_key(each.device) == device_key(device.name)]
    loaded = {kernel.name for kernel in registry()}  # A program's own kernel is unknown until its first `launch`.
    listed = [(answer.kernel, answer.problem) for answer in pinned if answer.kernel in loaded] + _listed(problems)
    lookups: list[list[Callable[[], Answer]]] = []
    for name, fields in listed:
        kernel = registry().get(name)
        ranges = {name: sizes for name, sizes in fields.items() if isinstance(sizes, range)}
        if not ranges:
            lookups.append([configs().answer(kernel, fields, device)[1].model_copy])
        elif all(ranges.values()):
            count = math.prod(len(sizes[: _MOST_PROBLEMS + 1]) for sizes in ranges.values())
            if sum(map(len, lookups)) + count > _MOST_PROBLEMS:
                raise InvalidInput(f"warmup takes ranges of at most {_MOST_PROBLEMS:,} problems in all", "problems")
            parse_problem(kernel, {**fields, **{name: sizes[-1] for name, sizes in ranges.items()}})
            look_up = configs().preview(
                kernel, {**fields, **{name: sizes[0] for name, sizes in ranges.items()}}, device
            )
            each_size = (dict(zip(ranges, values, strict=True)) for values in product(*ranges.values()))
            lookups.append([partial(look_up, {**fields, **sizes}) for sizes in each_size])
    return lookups


def _listed(problems: Problems) -> list[tuple[str, Any]]:
    if isinstance(problems, Mapping) and all(isinstance(listed, Iterable) for listed in problems.values()):
        pairs = [(name, fields) for name, listed in problems.items() for fields in listed]
        if all(isinstance(fields, Mapping) for _, fields in pairs):
            return pairs
    raise InvalidInput('problems must have a list for each kernel, as in {"matmul": [{"m": 1, …}]}', "problems")
