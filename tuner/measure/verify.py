"""Verifies a config: its outputs are within tolerance of the reference, and it wrote nothing else.

Tensors lie between guard bands of known bytes, so that an out-of-bounds access shows. Outputs are poisoned before a
launch, so that a missed write does.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel

from warptune.kernels.core.admission import admit_tensors
from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.kernel import Kernel, Tolerance
from warptune.kernels.core.tensors import as_tuple, tensors_in
from warptune.records import Config, Device
from warptune.tuner.measure.jitter import jitter
from warptune.tuner.measure.magnitude import Again, local_rms
from warptune.tuner.measure.repeat import intermittent_fault
from warptune.tuner.process.child import Failure
from warptune.tuner.task import TaskFailed

_GUARD_BYTES = 64 * 1024
# Around inputs: NaN in every floating-point type, so that a stray read spoils the result.
INPUT_FILL = 0xFF
# Around outputs: something else, so that copying an input's guard band over an output's shows too.
OUTPUT_FILL = 0xA5
_DRAWS = 8  # of inputs, until they can tell configs apart. A small problem's may fail to by chance
_FINEST_DEFAULT = {torch.float32: 1e-4, torch.float64: 1e-10}


class GuardedStorage:
    """A copy of a tensor's whole storage between two guard bands."""

    def __init__(self, tensor: torch.Tensor, fill: int) -> None:
        self._fill = fill
        self._size = tensor.untyped_storage().nbytes()
        padded = -(-self._size // 8) * 8  # so that it can be compared eight bytes at a time
        self.memory = torch.full((padded + 2 * _GUARD_BYTES,), fill, dtype=torch.uint8, device=tensor.device)
        self._inside = self.memory[_GUARD_BYTES : _GUARD_BYTES + self._size]

    def view_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same place in this memory as `tensor` has in its own, so strides and alignment are kept."""
        offset = _GUARD_BYTES // tensor.element_size() + tensor.storage_offset()
        return self.memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)

    def copy_storage(self, tensor: torch.Tensor) -> None:
        self._inside.copy_(bytes_of_storage(tensor))

    def stray_write(self, tensor: torch.Tensor) -> str | None:
        """Where a byte that is no part of `tensor`, a view of this memory, has changed."""
        before, after = self.memory[:_GUARD_BYTES], self.memory[_GUARD_BYTES + self._size :]
        if bool(torch.cat((before, after)).ne(self._fill).any()):
            if len(past := after.ne(self._fill).nonzero()):
                return f"up to {int(past[-1]) + 1:,} bytes past the end"
            return f"up to {_GUARD_BYTES - int(before.ne(self._fill).nonzero()[0]):,} bytes before the start"
        if tensor.nbytes < self._size:
            gaps, size = self.memory.clone(), tensor.element_size()
            strides = [*(stride * size for stride in tensor.stride()), 1]
            gaps.as_strided((*tensor.shape, size), strides, int(tensor.storage_offset()) * size).fill_(self._fill)
            if bool(gaps.ne(self._fill).any()):
                return "into the gaps between the elements"
        return None


class WriteDetector:
    """Compares a tensor's whole storage with a copy, bit for bit."""

    def __init__(self, tensor: torch.Tensor) -> None:
        memory = bytes_of_storage(tensor)
        self._live = memory.view(torch.int64) if len(memory) % 8 == 0 and len(memory) else memory
        self._kept = self._live.clone()

    def unchanged(self) -> bool:
        return torch.equal(self._live, self._kept)


def bytes_of_storage(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Mismatch(NamedTuple):
    wrong_elements: int
    message: str


class Expectation:
    """The range that each element of an output must lie in."""

    def __init__(
        self,
        name: str,
        out: torch.Tensor,
        reference: object,
        tolerance: Tolerance | float | None,
        again: Again | None = None,
    ) -> None:
        if not isinstance(reference, torch.Tensor) or reference.shape != out.shape:
            found = tuple(reference.shape) if isinstance(reference, torch.Tensor) else type(reference).__name__
            raise TaskFailed(f"the reference for {name} is {found}, but the output's shape is {tuple(out.shape)}")
        if out.is_complex():
            raise TaskFailed(f"{name} is complex; give its real and imaginary parts, as torch.view_as_real does")
        self._name = name
        allowed = _as_tolerance(tolerance, out.dtype)
        if out.dtype == torch.bool or not (out.is_floating_point() or any(allowed)):
            self._low = self._high = reference.to(out.device, out.dtype, copy=True)
            return
        narrow = out.is_floating_point() and out.element_size() <= 4
        expected = reference.detach().to(out.device, torch.float32 if narrow else torch.float64)
        if bool(expected.isnan().any()):
            raise TaskFailed(f"the reference for {name} holds NaN, so no config could pass")
        # An infinity must be matched exactly, and says nothing of the data's scale.
        error = expected.nan_to_num(posinf=0.0, neginf=0.0).abs_()
        floor: torch.Tensor | float = allowed.absolute
        if allowed.of_rms:
            floor = local_rms(error, again).mul_(allowed.of_rms).add_(allowed.absolute + _underflow(out.dtype))
        error.mul_(allowed.relative).add_(floor)
        self._low, self._high = expected - error, error.add_(expected)

    @property
    def is_infinite(self) -> bool:
        return bool(self._low.isinf().all())

    def poison(self, out: torch.Tensor) -> None:
        """Fills the output with values that cannot pass."""
        if out.is_floating_point():
            out.fill_(math.nan)
        elif out.dtype == torch.bool:
            out.copy_(self._low.logical_not())
        else:
            out.copy_(self._low.to(out.dtype) ^ (torch.iinfo(out.dtype).max // 2 + 1))

    def is_wrong(self, out: torch.Tensor) -> torch.Tensor:
        """A boolean scalar on the output's device. The host does not wait for it."""
        return self._passes(out).all().logical_not_()

    def _passes(self, out: torch.Tensor) -> torch.Tensor:
        """NaN is in no range."""
        if out.is_floating_point() and out.element_size() == 1:
            out = out.float()
        return (out >= self._low).logical_and_(out <= self._high)

    def mismatch(self, out: torch.Tensor) -> Mismatch | None:
        passes = self._passes(out)
        if bool(passes.all()):
            return None
        wide = self._low.dtype if self._low.is_floating_point() else torch.float64
        got, low, high = out.to(wide), self._low.to(wide), self._high.to(wide)
        excess = torch.maximum(low - got, got - high).nan_to_num_(nan=math.inf).masked_fill_(passes, -1)
        at = tuple(int(axis) for axis in np.unravel_index(int(excess.argmax()), out.shape))
        bottom, top, value, wrong = float(low[at]), float(high[at]), float(got[at]), out.numel() - int(passes.sum())
        expected = f"{bottom:.6g}" if bottom == top else f"{(bottom + top) / 2:.6g} ± {(top - bottom) / 2:.2g}"
        hint = " (NaN also marks an element that was never written)" if math.isnan(value) else ""
        worst = f"The worst, at {list(at)}, is {value:.6g}; expected {expected}{hint}"
        return Mismatch(wrong, f"{wrong:,} of {out.numel():,} elements of {self._name} are wrong. {worst}")


def _underflow(dtype: torch.dtype) -> float:
    """What is lost near zero: one subnormal step, or all of float32's subnormals, which GPUs flush."""
    if not dtype.is_floating_point:
        return 0.0
    flushed = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).tiny
    return max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, flushed)


def _as_tolerance(given: Tolerance | float | None, dtype: torch.dtype) -> Tolerance:
    if given is None:
        # Two units in the last place. The wide types get more, as a long sum's order shows in them.
        given = _FINEST_DEFAULT.get(dtype, 2 * torch.finfo(dtype).eps) if dtype.is_floating_point else 0.0
    if fault := tolerance_fault(given):
        raise TaskFailed(fault)
    return given if isinstance(given, Tolerance) else Tolerance(relative=given, of_rms=given)


def tolerance_fault(given: Tolerance | float) -> str | None:
    with suppress(TypeError):
        if all(0 <= term < math.inf for term in (given if isinstance(given, Tolerance) else [given])):
            return None
    return f"a tolerance must be finite and not negative, as a number or a Tolerance, not {given!r}"


@dataclass(frozen=True)
class Candidate:
    """A config bound to the verifier's tensors."""

    launch: Callable[[], object]
    prepared: dict[str, WriteDetector]


@dataclass(frozen=True)
class _Output:
    name: str
    tensor: torch.Tensor
    guard: GuardedStorage
    expectation: Expectation
    initial: torch.Tensor | None


class Verifier:
    """One problem's inputs, outputs and reference, made once for all its configs."""

    def __init__(self, kernel: Kernel, problem: BaseModel, device: Device, on: torch.device, seed: int) -> None:
        self._kernel, self._problem, self._torch_device = kernel, problem, on
        torch.manual_seed(seed)
        for draw in range(1, _DRAWS + 1):
            self._draw(device)
            self._why_blind = self._blindness()
            if self._why_blind is None or draw == _DRAWS:
                break
            del self.inputs, self._detectors, self._outputs, self._out

    def require_telling_data(self) -> None:
        """For a task that stores a result. A mere test may be of a problem with nothing to compute."""
        if self._why_blind:
            raise TaskFailed(
                f"{self._kernel.name}.inputs cannot tell a wrong config from a right one: {self._why_blind}. "
                "Give random inputs, of a size at which the result stands clear of the tolerance"
            )

    def _draw(self, device: Device) -> None:
        kernel, problem, on = self._kernel, self._problem, self._torch_device
        with kernel_code(kernel, "inputs"):
            inputs = as_tuple(kernel.inputs(problem, on))
        with kernel_code(kernel, "output"):
            declared = kernel.output(problem, on)
        outputs = as_tuple(declared)
        if not outputs or len(tensors_in(outputs)) != len(outputs):
            raise TaskFailed(f"{kernel.name}.output must return a tensor or a tuple of tensors")
        admit_tensors(problem, tensors_in(inputs), outputs, device)

        self.inputs = _guarded_inputs(inputs)
        del inputs
        self._detectors = _detectors("input", self.inputs)
        self._outputs = self._guarded_outputs(outputs)
        if changed := _changed(self._detectors):
            raise TaskFailed(f"{kernel.name}.reference or .initial changed {changed}; they must work on copies")
        tensors = tuple(output.tensor for output in self._outputs)
        self._out = tensors if isinstance(declared, tuple | list) else tensors[0]

    def _blindness(self) -> str | None:
        """Why passing on this data would prove nothing. A kernel that reads no tensor may well write only zeros."""
        inputs = [tensor for tensor in tensors_in(self.inputs) if tensor.numel()]
        if not inputs or not any(output.tensor.numel() for output in self._outputs):
            return None
        if all(map(_is_blank, inputs)):
            return "they hold only zeros or NaN"
        self.poison()
        if not self._is_wrong():
            return "the outputs' initial values already pass"
        for output in self._outputs:
            output.tensor.zero_()
        if not self._is_wrong():
            return "an output of zeros would pass"
        if all(output.expectation.is_infinite for output in self._outputs):
            return "the reference is infinite everywhere"
        return None

    def _is_wrong(self) -> torch.Tensor:
        return torch.stack([output.expectation.is_wrong(output.tensor) for output in self._outputs]).any()

    def candidate(self, config: Config) -> Candidate:
        own = dict(config)
        inputs = as_tuple(self._kernel.prepare(self._problem, own, *self.inputs))
        made = [None if any(value is given for given in self.inputs) else value for value in inputs]
        return Candidate(
            launch=lambda: self._kernel.launch(self._problem, own, self._out, *inputs),
            prepared=_detectors("prepared input", made),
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

    def verify_repeatedly(self, candidate: Candidate) -> None:
        fault = intermittent_fault(candidate.launch, self.poison, self._is_wrong)
        self.check_surroundings(candidate)
        if fault:
            raise Failure("wrong", fault, needs_restart=True)

    def check_outputs(self, candidate: Candidate) -> None:
        self.check_surroundings(candidate)
        for output in self._outputs:
            if mismatch := output.expectation.mismatch(output.tensor):
                # Whatever state the kernel keeps between launches may be spoilt too, and would fail the next config.
                raise Failure("wrong", mismatch.message, needs_restart=True)

    def check_surroundings(self, candidate: Candidate) -> None:
        if self._torch_device.type == "cuda":
            torch.cuda.synchronize()
        for output in self._outputs:
            if stray := output.guard.stray_write(output.tensor):
                # It may have written further still, into anything that the process holds.
                raise Failure("wrong", f"it wrote {stray} of {output.name}", needs_restart=True)
        if changed := _changed(self._detectors | candidate.prepared):
            raise Failure("wrong", f"it changed {changed}, or the memory beside it", needs_restart=True)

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
            name, guard = f"output {place}" if count > 1 else "the output", GuardedStorage(out, OUTPUT_FILL)
            expectation = Expectation(name, out, references[place], tolerances[place], partial(self._again, place))
            guarded.append(_Output(name, guard.view_like(out), guard, expectation, initials[place]))
        return guarded

    def _again(self, place: int, seed: int) -> torch.Tensor:
        """The reference for one output, on inputs that are rounded another way."""
        inputs = list(self.inputs)
        for at, value in enumerate(inputs):
            if isinstance(value, torch.Tensor) and (moved := jitter(value, seed << 16 | at)) is not None:
                inputs[at] = moved
        with kernel_code(self._kernel, "reference"), torch.no_grad():
            reference: torch.Tensor = as_tuple(self._kernel.reference(self._problem, *inputs))[place]
        return reference

    def _one_each(self, method: str, values: tuple[Any, ...], count: int) -> tuple[Any, ...]:
        if len(values) != count:
            raise TaskFailed(f"{self._kernel.name}.{method} gave {len(values)} values for {count} outputs")
        return values


def _guarded_inputs(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Inputs that are views of one storage stay so."""
    guards: dict[int, GuardedStorage] = {}

    def guarded(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage().data_ptr()) not in guards:
            guards[storage] = GuardedStorage(tensor, INPUT_FILL)
            guards[storage].copy_storage(tensor)
        return guards[storage].view_like(tensor)

    return tuple(guarded(value) if isinstance(value, torch.Tensor) else value for value in inputs)


def _is_blank(tensor: torch.Tensor) -> bool:
    if tensor.element_size() == 1:  # torch computes little in 8-bit floats
        return not tensor.view(torch.uint8).any()
    return not tensor.ne(0).logical_and_(tensor.eq(tensor)).any()


def _detectors(title: str, values: Sequence[Any]) -> dict[str, WriteDetector]:
    return {f"{title} {at}": WriteDetector(value) for at, value in enumerate(values) if isinstance(value, torch.Tensor)}


def _changed(detectors: dict[str, WriteDetector]) -> str | None:
    return next((name for name, detector in detectors.items() if not detector.unchanged()), None)
