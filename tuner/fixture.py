"""One problem's inputs, outputs and reference, made once, and the verification of a config against them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import BaseModel

from warptune.kernels.admission import admit_tensors
from warptune.kernels.faults import kernel_code
from warptune.kernels.kernel import Kernel, Tolerance
from warptune.kernels.tensors import as_tuple, tensors_in
from warptune.records import Config, Device
from warptune.tuner.children import Failure
from warptune.tuner.expectation import Expectation
from warptune.tuner.guards import INPUT_FILL, OUTPUT_FILL, Guarded, Snapshot
from warptune.tuner.task import TaskFailed


@dataclass(frozen=True)
class Candidate:
    """A config bound to the fixture's tensors."""

    launch: Callable[[], object]
    prepared: dict[str, Snapshot]


@dataclass(frozen=True)
class _Output:
    name: str
    tensor: torch.Tensor
    guard: Guarded
    expectation: Expectation
    initial: torch.Tensor | None


class Fixture:
    def __init__(self, kernel: Kernel, problem: BaseModel, device: Device, place: torch.device, seed: int) -> None:
        self._kernel, self._problem, self._place = kernel, problem, place
        torch.manual_seed(seed)
        with kernel_code(kernel, "inputs"):
            inputs = as_tuple(kernel.inputs(problem, place))
        with kernel_code(kernel, "output"):
            declared = kernel.output(problem, place)
        outputs = as_tuple(declared)
        if not outputs or len(tensors_in(outputs)) != len(outputs):
            raise TaskFailed(f"{kernel.name}.output must return a tensor or a tuple of tensors")
        admit_tensors(problem, tensors_in(inputs), outputs, device)

        self.inputs = _guarded_inputs(inputs)
        del inputs
        self._snapshots = _snapshots("input", self.inputs)
        self._outputs = self._guarded_outputs(outputs)
        if changed := _changed(self._snapshots):
            raise TaskFailed(f"{kernel.name}.reference or .initial changed {changed}; they must work on copies")
        tensors = tuple(output.tensor for output in self._outputs)
        self._out = tensors if isinstance(declared, tuple | list) else tensors[0]

    def candidate(self, config: Config) -> Candidate:
        own = dict(config)
        inputs = as_tuple(self._kernel.prepare(self._problem, own, *self.inputs))
        made = [None if any(value is given for given in self.inputs) else value for value in inputs]
        return Candidate(
            launch=lambda: self._kernel.launch(self._problem, own, self._out, *inputs),
            prepared=_snapshots("prepared input", made),
        )

    def restore(self) -> None:
        """Gives the outputs that have starting values those values again."""
        for output in self._outputs:
            if output.initial is not None:
                output.tensor.copy_(output.initial)

    def poison(self) -> None:
        for output in self._outputs:
            output.expectation.poison(output.tensor)
        self.restore()

    def verify(self, candidate: Candidate) -> None:
        """Runs the candidate once. Raises `Failure` unless it wrote the right values, and nothing else."""
        self.poison()
        candidate.launch()
        self.check_outputs(candidate)

    def check_outputs(self, candidate: Candidate) -> None:
        self.check_surroundings(candidate)
        for output in self._outputs:
            if mismatch := output.expectation.mismatch(output.tensor):
                # Whatever state the kernel keeps between launches may be spoilt too, and would fail the next config.
                raise Failure("wrong", mismatch, spoils_process=True)

    def check_surroundings(self, candidate: Candidate) -> None:
        if self._place.type == "cuda":
            torch.cuda.synchronize()
        for output in self._outputs:
            if stray := output.guard.stray_write(output.tensor):
                # It may have written further still, into anything that the process holds.
                raise Failure("wrong", f"it wrote {stray} of {output.name}", spoils_process=True)
        if changed := _changed(self._snapshots | candidate.prepared):
            raise Failure("wrong", f"it changed {changed}, or the memory beside it", spoils_process=True)

    def _guarded_outputs(self, outputs: Sequence[torch.Tensor]) -> list[_Output]:
        kernel, problem, count = self._kernel, self._problem, len(outputs)
        with kernel_code(kernel, "reference"), torch.no_grad():
            references = self._one_each("reference", as_tuple(kernel.reference(problem, *self.inputs)), count)
        with kernel_code(kernel, "initial"):
            given = kernel.initial(problem, *self.inputs)
            initials = self._one_each("initial", (None,) * count if given is None else as_tuple(given), count)
        with kernel_code(kernel, "tolerance"):
            allowed = kernel.tolerance(problem)
            for_all = allowed is None or isinstance(allowed, Tolerance | float | int)
            tolerances = self._one_each("tolerance", (allowed,) * count if for_all else as_tuple(allowed), count)
        guarded = []
        for place, out in enumerate(outputs):
            name, guard = f"output {place}" if count > 1 else "the output", Guarded(out, OUTPUT_FILL)
            expectation = Expectation(name, out, references[place], tolerances[place])
            guarded.append(_Output(name, guard.view_like(out), guard, expectation, initials[place]))
        return guarded

    def _one_each(self, method: str, values: tuple[Any, ...], count: int) -> tuple[Any, ...]:
        if len(values) != count:
            raise TaskFailed(f"{self._kernel.name}.{method} gave {len(values)} values for {count} outputs")
        return values


def _guarded_inputs(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Inputs that are views of one storage stay so."""
    guards: dict[int, Guarded] = {}

    def guarded(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage().data_ptr()) not in guards:
            guards[storage] = Guarded(tensor, INPUT_FILL)
            guards[storage].copy_storage(tensor)
        return guards[storage].view_like(tensor)

    return tuple(guarded(value) if isinstance(value, torch.Tensor) else value for value in inputs)


def _snapshots(title: str, values: Sequence[Any]) -> dict[str, Snapshot]:
    return {f"{title} {at}": Snapshot(value) for at, value in enumerate(values) if isinstance(value, torch.Tensor)}


def _changed(snapshots: dict[str, Snapshot]) -> str | None:
    return next((name for name, snapshot in snapshots.items() if not snapshot.unchanged()), None)
