"""Pinning a program's configs, and building them before its first request."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import triton

from warptune.errors import InvalidInput
from warptune.kernels.core.launching import device_of, standing_in_for
from warptune.kernels.core.tensors import as_tuple, without_data
from warptune.records import Answer, Scalar, device_key
from warptune.runtime.lookup.resolver import Configs, configs, registry, use
from warptune.runtime.lookup.snapshot_file import Snapshot, read_snapshot, write_snapshot
from warptune.runtime.ops.launch_recorder import diverted_launches
from warptune.runtime.ops.op import forget_signatures


def save_snapshot(path: str | os.PathLike[str]) -> None:
    """Writes the config of every problem that this process has run, warmed up or pinned."""
    write_snapshot(Path(path), Snapshot(configs().answers(), configs().wrong_configs()))


def load_snapshot(path: str | os.PathLike[str]) -> None:
    """From now on the ops take their configs from this file alone. `WARPTUNE_SNAPSHOT` does the same at the start."""
    use(Configs(read_snapshot(Path(path))))
    forget_signatures()


def warmup(problems: Mapping[str, Iterable[Mapping[str, Scalar]]] | None = None) -> list[Answer]:
    """Builds and loads, for the current GPU, the snapshot's configs and those of `problems`, given by kernel name.

    It runs nothing and takes no memory for tensors. Returns what each problem will run.
    """
    device = device_of(torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu"))
    pinned = [each for each in configs().snapshot or () if device_key(each.device) == device_key(device.name)]
    wanted: list[tuple[str, Mapping[str, Scalar]]] = [(answer.kernel, answer.problem) for answer in pinned]
    wanted += _listed(problems or {})
    answers = []
    for name, fields in wanted:
        query, answer = configs().answer(kernel := registry().get(name), fields, device)
        if not triton.knobs.runtime.interpret and device.target != "cpu":
            inputs, out = without_data(kernel, query.problem)
            with standing_in_for(device), diverted_launches(_build):
                prepared = as_tuple(kernel.prepare(query.problem, answer.config, *inputs))
                kernel.launch(query.problem, answer.config, out, *prepared)
        answers.append(answer.model_copy(deep=True))
    return answers


def _listed(problems: Mapping[str, Iterable[Mapping[str, Scalar]]]) -> list[tuple[str, Mapping[str, Scalar]]]:
    if isinstance(problems, Mapping) and all(isinstance(listed, Iterable) for listed in problems.values()):
        pairs = [(name, fields) for name, listed in problems.items() for fields in listed]
        if all(isinstance(fields, Mapping) for _, fields in pairs):
            return pairs
    raise InvalidInput('problems must have a list for each kernel, as in {"matmul": [{"m": 1, …}]}', "problems")


def _build(run: Any, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    compiled = run(function, *arguments, **options | {"warmup": True})
    compiled._init_handles()  # This builds the host's launcher too.
    return compiled
