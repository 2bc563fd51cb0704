"""Records one call of a launcher, so that later calls can skip its Python.

A call can be replayed if it only takes views, allocates and starts Triton kernels, and if every tensor that those get
lies in an input, an allocation or the stream's counters. Launchers read no values, so they do the same for the same
signature.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C._dynamo import guards
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from warptune.kernels.common.tma import Shifted
from warptune.runtime.ops import launch_replay
from warptune.runtime.ops.launch_replay import Allocator, Binder, Launch, LaunchReplay

Tensors = Sequence[torch.Tensor | None]
Handler = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]

_EMPTY = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_divert_lock = threading.RLock()


class _NotReplayable(Exception):
    pass


def record(
    call: Callable[[Tensors], list[torch.Tensor]], inputs: Tensors, device: torch.device
) -> tuple[list[torch.Tensor], LaunchReplay | None]:
    """Makes the call. Its outputs, and how to repeat it if that is certain."""
    separate = [None if tensor is None else _with_own_storage(tensor) for tensor in inputs]
    stream = driver.active.get_current_stream(driver.active.get_current_device())
    recorder = _Recorder(
        [tensor for tensor in separate if tensor is not None], launch_replay.counters_of(device, stream)
    )
    with recorder, diverted_launches(recorder.launch):
        outputs = call(separate)
    try:
        return outputs, recorder.replay(device, outputs)
    except _NotReplayable:
        return outputs, None


@contextmanager
def diverted(owner: object, name: str, handle: Handler) -> Iterator[None]:
    """This thread's calls of a function go to `handle(function, first_argument, other_arguments, options)`."""
    with _divert_lock:
        usual, thread = getattr(owner, name), threading.get_ident()

        def patched(first: Any, /, *arguments: Any, **options: Any) -> Any:
            if threading.get_ident() != thread:
                return usual(first, *arguments, **options)
            return handle(usual, first, arguments, options)

        setattr(owner, name, patched)
        try:
            yield
        finally:
            setattr(owner, name, usual)


diverted_launches = partial(diverted, JITFunction, "run")


def load_only(run: Any, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """For `diverted_launches`: builds and loads a kernel, and does not start it."""
    compiled = run(function, *arguments, **options | {"warmup": True})
    compiled._init_handles()  # This builds the host's launcher too.
    return compiled


def _with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory. A view then shows which input it comes from, even where inputs overlap, as q, k and v may."""
    storage: Any = tensor.untyped_storage()
    return tensor.new_empty(0).set_(storage[:], tensor.storage_offset(), tensor.shape, tensor.stride())


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[torch.Tensor], counters: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._roots, self._counters = [*inputs, counters], len(inputs)
        self._allocators: list[Allocator] = []
        self._launches: list[tuple[Any, Any, list[object]]] = []
        self._did_other_work = self._uses_counters = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in _EMPTY or name == "zeros":
            self._roots.append(result)
            self._allocators.append(_allocator(result, name in _EMPTY))
        elif func._schema.is_mutable or not _is_view(result, args):
            self._did_other_work = True
        return result

    def launch(self, run: Any, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        compiled = run(function, *arguments, **options)
        named = {name: value for name, value in options.items() if name in function.arg_names}
        bound = function.signature.bind(*arguments, **named)
        bound.apply_defaults()
        grid = options["grid"](bound.arguments) if callable(options["grid"]) else options["grid"]
        self._did_other_work |= bool(options["warmup"] or function.pre_run_hooks or compiled is None)
        self._launches.append((compiled, (*grid, 1, 1)[:3], list(bound.arguments.values())))
        return compiled

    def replay(self, device: torch.device, outputs: list[torch.Tensor]) -> LaunchReplay:
        if self._did_other_work or not self._launches:
            raise _NotReplayable
        launches = [Launch(compiled, grid, *self._split(arguments)) for compiled, grid, arguments in self._launches]
        places = [self._allocation_of(output) for output in outputs]
        return LaunchReplay(device, self._allocators, launches, places, self._uses_counters)

    def _allocation_of(self, output: torch.Tensor) -> int:
        root = self._roots[number := self._root_of(output)]
        if number <= self._counters or output.dtype != root.dtype or not output.is_set_to(root):
            raise _NotReplayable
        return number - self._counters - 1

    def _root_of(self, tensor: torch.Tensor) -> int:
        for number, root in enumerate(self._roots):
            if _storage(root) == _storage(tensor):
                self._uses_counters |= number == self._counters
                return number
        raise _NotReplayable

    def _split(self, values: Sequence[object]) -> tuple[list[object], list[tuple[int, Binder]]]:
        """The values that stay, with None for the others so that no tensor is kept alive, and binders for those."""
        binders = [self._binder(value) for value in values]
        kept = [None if binder else value for value, binder in zip(values, binders, strict=True)]
        return kept, [(place, binder) for place, binder in enumerate(binders) if binder]

    def _binder(self, value: Any) -> Binder | None:
        if isinstance(value, torch.Tensor | Shifted):
            root = self._root_of(value.tensor if isinstance(value, Shifted) else value)
            return launch_replay.pointer_binder(root, value.data_ptr() - self._roots[root].data_ptr())
        if isinstance(value, tuple | list):
            items, binders = self._split(value)
            return launch_replay.tuple_binder(items, binders) if binders else None
        if type(value).__name__ == "TensorDescriptor" and (base := self._binder(value.base)):
            return launch_replay.descriptor_binder(value, base)
        if hasattr(value, "data_ptr") or hasattr(value, "base"):
            raise _NotReplayable
        return None


def _allocator(like: torch.Tensor, is_empty: bool) -> Allocator:
    shape = tuple(like.shape)
    if not is_empty:
        return (partial(torch.zeros, shape, dtype=like.dtype, device=like.device),) * 2
    # As Inductor's code allocates: on the current GPU, and past the dispatcher.
    quick = partial(getattr(guards, f"_empty_strided_{like.device.type}"), shape, like.stride(), like.dtype)
    return quick, partial(torch.empty_strided, shape, like.stride(), dtype=like.dtype, device=like.device)


def _is_view(result: Any, arguments: Sequence[Any]) -> bool:
    if not arguments or not isinstance(arguments[0], torch.Tensor):
        return False
    results = result if isinstance(result, tuple | list) else [result]
    return all(isinstance(each, torch.Tensor) and _storage(each) == _storage(arguments[0]) for each in results)
