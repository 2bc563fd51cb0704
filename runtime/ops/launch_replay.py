"""The ops' fast path: repeats a recorded call's allocations, and starts its compiled kernels on the new addresses."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from triton import knobs
from triton.runtime import driver

from warptune.kernels.common.split_k import zeroed_counters

# Makes one argument of a launch from the addresses of the inputs, the counters and the allocations, in that order.
Binder = Callable[[list[int]], object]
# Two ways to make one tensor. The second is for deterministic algorithms, under which PyTorch fills new memory.
Allocator = tuple[Callable[[], torch.Tensor], ...]


class Launch(NamedTuple):
    compiled: Any
    grid: tuple[int, ...]
    arguments: list[object]
    binders: list[tuple[int, Binder]]  # For the arguments that hold addresses, by their places.


class LaunchReplay:
    """It holds no tensor and never changes, so threads and streams share it."""

    def __init__(
        self,
        device: torch.device,
        allocators: list[Allocator],
        launches: list[Launch],
        outputs: list[int],
        uses_counters: bool,
    ) -> None:
        self._device, self._allocators, self._outputs, self._uses_counters = device, allocators, outputs, uses_counters
        self._launches = [
            (compiled.run, grid, (compiled.function, compiled.packed_metadata, None, None, None), arguments, binders)
            for compiled, grid, arguments, binders in launches
        ]
        self._binaries = [launch.compiled for launch in launches]  # A newer Triton unloads one that nobody holds.
        self._current_gpu, self._current_stream = driver.active.get_current_device, driver.active.get_current_stream
        if device.type == "cuda":  # Without `torch.cuda`'s wrappers, as CUDA has been initialised.
            self._current_gpu = torch._C._cuda_getDevice
        self._gpu = self._current_gpu()

    def __call__(self, addresses: list[int]) -> list[torch.Tensor] | None:
        """The outputs, or None if only the launcher can serve this call. It extends `addresses`."""
        if self._current_gpu() != self._gpu or has_launch_hooks():
            return None
        stream = self._current_stream(self._gpu)
        # Always asked: it also gives a new thread the CUDA context that Triton needs to encode a descriptor.
        if is_capturing(self._device) and self._uses_counters:
            return None
        addresses.append(counters_of(self._device, stream).data_ptr() if self._uses_counters else 0)
        allocations, is_deterministic = [], torch._C._get_deterministic_algorithms()
        for ways in self._allocators:
            allocations.append(allocation := ways[is_deterministic]())
            addresses.append(allocation.data_ptr())
        for run, grid, handles, recorded, binders in self._launches:
            arguments = recorded.copy()
            for place, bind in binders:
                arguments[place] = bind(addresses)
            run(*grid, stream, *handles, *arguments)
        return [allocations[place] for place in self._outputs]

    def with_arguments(self, changes: Mapping[int, object]) -> "LaunchReplay":
        """A copy whose first launch has other values or binders at these places."""
        (run, grid, handles, arguments, binders), *later = self._launches
        arguments, binders = arguments.copy(), [each for each in binders if each[0] not in changes]
        for place, change in changes.items():
            if callable(change):
                binders.append((place, change))
            else:
                arguments[place] = change
        changed = object.__new__(LaunchReplay)
        changed.__dict__ = vars(self) | {"_launches": [(run, grid, handles, arguments, binders), *later]}
        return changed


def has_launch_hooks() -> bool:
    """Such as a profiler's. They are told of a launch by Triton's own path."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@lru_cache(maxsize=1024)
def counters_of(device: torch.device, stream: int) -> torch.Tensor:
    """The split-K counters that launchers use on the current stream, outside a capture.

    Another thread makes them: while `torch.compile` warms a CUDA graph up, what this one allocates goes to the graph's
    pool, where nothing may outlive the call.
    """
    current, made = torch.cuda.current_stream(device) if device.type == "cuda" else None, []

    def make() -> None:
        with torch.cuda.stream(current):
            made.append(zeroed_counters(1, device))

    maker = threading.Thread(target=make)
    maker.start()
    maker.join()
    return made[0] if made else zeroed_counters(1, device)  # This raises what the thread met.


def pointer_binder(root: int, offset: int) -> Binder:
    """Triton's launchers take an integer for a pointer."""
    return (lambda addresses: addresses[root] + offset) if offset else itemgetter(root)


def tuple_binder(items: Sequence[object], binders: list[tuple[int, Binder]]) -> Binder:
    def bind(addresses: list[int]) -> object:
        bound = list(items)
        for place, binder in binders:
            bound[place] = binder(addresses)
        return tuple(bound)

    return bind


class _Base:
    """What a launcher reads of a descriptor's tensor."""

    __slots__ = ("address", "dtype")

    def __init__(self, address: object, dtype: torch.dtype) -> None:
        self.address, self.dtype = address, dtype

    def data_ptr(self) -> object:
        return self.address


def descriptor_binder(descriptor: Any, base: Binder) -> Binder:
    kind, dtype, fields = type(descriptor), descriptor.base.dtype, vars(descriptor) | {"base": None}

    def bind(addresses: list[int]) -> object:
        bound = object.__new__(kind)  # Its checks are slow, and have passed for this alignment.
        bound.__dict__ = {**fields, "base": _Base(base(addresses), dtype)}
        return bound

    return bind
