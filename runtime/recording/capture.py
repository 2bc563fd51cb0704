"""In a program under `warptune record`: saves the first call for each key of an autotuned kernel."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from warptune._recordings import (
    CallHeader,
    ListedCall,
    Manifest,
    SearchBudget,
    Skipped,
    call_file,
    digest_of,
    pack_call,
    part_file,
    write_whole,
)
from warptune.errors import InvalidInput
from warptune.kernels.core.faults import summary
from warptune.records import Problem
from warptune.runtime.autotuning.cache import fingerprint_of, kernel_name, problem_of
from warptune.runtime.autotuning.candidates import Candidates
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.standalone import Nameless
from warptune.runtime.autotuning.trials import Trials
from warptune.runtime.autotuning.zeros import unproven_zeros
from warptune.runtime.recording.objects import OBJECTS, Encoder


def record(folder: Path, call: KernelCall, candidates: Candidates, capturing: bool) -> bool:
    """False if the next call for this key should be tried too. What cannot be recorded is noted, and raises nothing."""
    kernel, problem = kernel_name(call), None
    try:
        problem = problem_of(call)
        if len(candidates.configs) == 1 and not call.reference:
            raise InvalidInput("pruning leaves one config, so there is nothing to tune")
        if capturing or _launches_nothing(call, candidates.configs[0]):
            why = "while a CUDA graph was captured" if capturing else "with an empty grid"
            _skip(folder, kernel, problem, f"it was called only {why}")
            return False
        fingerprint = fingerprint_of(call, candidates, unproven_zeros(call))
        if not (part := part_file(folder, _name(kernel, problem, fingerprint))).exists():  # Another rank was first.
            archive = _archive(call, candidates, problem, fingerprint)
            listed = ListedCall(kernel=kernel, problem=problem, digest=digest_of(archive))
            write_whole(call_file(folder, listed.digest), archive)
            write_whole(part, Manifest(calls=[listed]).model_dump_json().encode())
    except Exception as error:
        _skip(folder, kernel, problem, str(error) if isinstance(error, InvalidInput | Nameless) else summary(error))
    return True


def _skip(folder: Path, kernel: str, problem: Problem | None, reason: str) -> None:
    noted = Manifest(skipped=[Skipped(kernel=kernel, problem=problem, reason=reason)])
    write_whole(part_file(folder, _name(kernel, problem, reason)), noted.model_dump_json().encode())


def _name(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _launches_nothing(call: KernelCall, config: Any) -> bool:
    grid = call.kwargs["grid"]
    with suppress(KeyError):  # It reads a default, or a heuristic's value.
        return 0 in (grid(call.for_hooks(config)) if callable(grid) else grid)
    return False


def _archive(call: KernelCall, candidates: Candidates, problem: Problem, fingerprint: str) -> bytes:
    tuner, space = call.tuner, candidates.space
    encoder = Encoder(all_values=bool(os.environ.get("WARPTUNE_RECORD_ALL_VALUES")))
    options = {
        "fn": tuner.fn,
        "configs": _beyond_its_space(candidates) if space else candidates.configs,
        "key": list(tuner.keys),
        "reset_to_zero": tuner.reset_to_zero,
        "restore_value": tuner.restore_value,
        "pre_hook": tuner.pre_hook if tuner.user_defined_pre_hook else None,
        "post_hook": tuner.post_hook if tuner.user_defined_post_hook else None,
    }
    roots = {
        "args": encoder.named(call.positional),
        "kwargs": encoder.named(call.kwargs),
        "autotuner": encoder.named(options | _benchmark_of(tuner)),
        "checks": encoder.named({"reference": call.reference, "tolerance": call.tolerance, "scratch": call.scratch}),
        "space": encoder.named(space.values) if space else None,
    }
    if any(b"pointer_type" in source for source in encoder.members.values()) and Trials(call).has_pointers:
        raise InvalidInput("its arguments hold addresses, which mean nothing in another process")
    encoder.finish()
    header = CallHeader(
        kernel=kernel_name(call),
        problem=problem,
        fingerprint=fingerprint,
        triton=triton.__version__,
        verified="reference" if call.reference else "consensus",
        zeros=[*unproven_zeros(call)],
        configs=candidates.records,
        space=SearchBudget(trials=space.trials, seconds=space.seconds) if space else None,
    )
    return pack_call(header, {OBJECTS: json.dumps({**roots, "nodes": encoder.nodes}).encode(), **encoder.members})


def _beyond_its_space(candidates: Candidates) -> list[Any]:
    """A pruning function may change configs, or make others."""
    space, listed = candidates.space, zip(candidates.records or (), candidates.configs, strict=False)
    return [config for record, config in listed if space and space.find(record) is None]


def _benchmark_of(tuner: Any) -> dict[str, Any]:
    if type(tuner)._bench is not Autotuner._bench or type(tuner).do_bench is not Autotuner.do_bench:
        raise InvalidInput(f"its class, {type(tuner).__name__}, times configs in a way of its own")
    # Triton makes a benchmark of these, which takes the place of `do_bench`.
    older = {"warmup": tuner.num_warmups, "rep": tuner.num_reps, "use_cuda_graph": tuner.use_cuda_graph or None}
    given = {name: value for name, value in older.items() if value is not None}
    return given or {"do_bench": vars(tuner).get("do_bench", tuner._do_bench)}
