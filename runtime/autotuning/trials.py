"""Launches a call with any config, in a sandbox, and collects what it wrote."""

import copy
import operator
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import InterpreterError

from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.sandbox import Buffer, Sandbox

_ADDRESSES = (1 << 40, 1 << 57)

# Made-up values for buffers, and for scalars by name.
Data = Mapping[Any, Any]


class Outputs(NamedTuple):
    """Of one trial."""

    written: dict[Buffer, torch.Tensor]  # the bits of each buffer that no longer holds its saved ones
    is_silent: bool  # It changed nothing that can be seen.
    is_hidden: bool  # It wrote to a hook's workspace, from which its result cannot be told.
    grid: tuple[int, ...]

    def bits(self, buffer: Buffer) -> torch.Tensor:
        return self.written.get(buffer, buffer.saved)


class Trials:
    def __init__(self, call: KernelCall) -> None:
        self.call = call
        self.sandbox = Sandbox([*call.tensors.items(), *call.described().items()])
        self.compared = [buffer for buffer in self.sandbox.buffers if buffer.arguments.isdisjoint(call.scratch)]
        self._descriptors = [(each, _fields(vars(each))) for each in call.descriptors().values()]

    def buffer_of(self, name: str) -> Buffer | None:
        """None for an empty tensor."""
        return next((buffer for buffer in self.sandbox.buffers if name in buffer.names), None)

    @cached_property
    def has_pointers(self) -> bool:
        """Whether an integer looks like an address, through which the kernel may write what no check can see."""
        low, high = _ADDRESSES
        wide = [each for each in self.sandbox.buffers if each.dtype in (torch.int64, torch.uint64)]
        tables = (((each.saved >= low) & (each.saved < high)).any() for each in wide if not each.is_margin)
        return any(tables) or any(isinstance(value, int) and low <= value < high for _, value in self.call.leaves())

    @contextmanager
    def holding(self, data: Data) -> Iterator[None]:
        """For a while, trials start from these values."""
        call, scalars = self.call, {name: value for name, value in data.items() if isinstance(name, str)}
        self.call = call.with_scalars(scalars) if scalars else call
        try:
            with self.sandbox.holding({each: value for each, value in data.items() if each not in scalars}):
                yield
        finally:
            self.call = call

    def restore(self) -> None:
        """Undoes what trials and hooks did, to tensors and to descriptors."""
        self.sandbox.restore()
        self._reset_descriptors()

    def rewind(self) -> None:
        """The same without waiting for the GPU, for configs whose outputs were seen."""
        self.sandbox.rewind()
        self._reset_descriptors()

    def _reset_descriptors(self) -> None:
        for descriptor, fields in self._descriptors:
            vars(descriptor).clear()
            vars(descriptor).update(_fields(fields))

    def build(self, config: Any) -> Any:
        """The config's hook runs first, as it may set a descriptor's block shape."""
        self.run_hook(config)
        return self.call.build(config)

    def run_hook(self, config: Any) -> None:
        if config.pre_hook:
            with self.sandbox.redirected():
                config.pre_hook(self.call.for_hooks(config))

    def launch(self, config: Any, around: Callable[[Callable[..., object]], object] = lambda run: run()) -> None:
        """One trial between its hooks. `around` is given the bare launch to call."""
        call, sandbox, named = self.call, self.sandbox, self.call.for_hooks(config)
        call.on_launch(config)

        def run(**options: Any) -> None:
            kwargs = sandbox.translate(call.kwargs) | options
            try:
                call.tuner.fn.run(*sandbox.translate(call.args), **kwargs, **config.all_kwargs())
            except InterpreterError as error:
                raise _as_if_compiled(error) from error.__cause__

        with sandbox.redirected():
            if config.pre_hook:
                config.pre_hook(named)
            call.tuner.pre_hook(named)
        failure = None
        try:
            around(run)
        except Exception as error:
            failure = error
            raise
        finally:
            with sandbox.redirected():
                call.tuner.post_hook(named, exception=failure)

    @contextmanager
    def benchmarked(self) -> Iterator[None]:
        """For the caller's benchmark, which launches by itself. All that it does acts on the copies.

        Its launches are handed them ready made. Redirection takes 30 µs for each tensor, which it would time too.
        """
        kernel, sandbox, thread = self.call.tuner.fn, self.sandbox, threading.get_ident()
        usual, redirect = kernel.run, sandbox.redirected()
        given = [each for _, value in self.call.leaves() for each in (value, getattr(value, "base", None))]
        copies = {id(each): sandbox.translate(each) for each in given if isinstance(each, torch.Tensor)}

        def run(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return usual(*args, **kwargs)
            # Inside an op that it has redirected, torch has popped it already.
            is_active = _get_current_function_mode() is redirect  # type: ignore[no-untyped-call]
            with _pop_mode_temporarily() if is_active else nullcontext():
                return usual(*sandbox.translate(args, copies), **sandbox.translate(kwargs, copies))

        with redirect, mock.patch.object(kernel, "run", run):
            yield

    def outputs(self, config: Any, fill: Mapping[Buffer, float] | None = None) -> Outputs:
        """Runs one trial from the saved state. `fill` gives buffers another value after the hooks have run."""
        self.restore()
        before: dict[Buffer, torch.Tensor] = {}
        written: dict[Buffer, torch.Tensor] = {}
        workspaces: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        grid: list[int] = []

        def noted_grid(meta: Any) -> Any:
            given = self.call.kwargs["grid"]
            grid[:] = map(operator.index, given(meta) if callable(given) else given)
            return tuple(grid)

        def observe(run: Callable[..., object]) -> None:
            for buffer, value in (fill or {}).items():
                buffer.live.view(buffer.dtype).fill_(value)
            before.update(self._snapshot())
            for name, view in self.call.described().items():
                if not self.sandbox.holds(view):
                    workspaces[name] = view, view.clone()
            run(grid=noted_grid)
            written.update(self._snapshot())  # before a `post_hook` can undo it

        def differs(buffer: Buffer, state: Mapping[Buffer, torch.Tensor]) -> bool:
            if buffer in before and buffer in state:
                return not torch.equal(state[buffer], before[buffer])
            return buffer in before or buffer in state

        self.launch(config, observe)
        by_kernel = {buffer for buffer in self.compared if differs(buffer, written)}
        # A `post_hook` may finish the work, as by summing a workspace into the output.
        finished = {
            buffer: bits for buffer, bits in self._snapshot(by_kernel).items() if differs(buffer, {buffer: bits})
        }
        is_hidden, is_finished = False, bool(finished)
        for name, (workspace, saved) in workspaces.items():
            if torch.equal(workspace.contiguous().view(torch.uint8), saved.contiguous().view(torch.uint8)):
                continue
            if not is_finished and (buffer := self.buffer_of(name)) and buffer in self.compared:
                finished |= _summed_into(buffer, workspace)
                is_hidden |= buffer not in finished
            workspace.copy_(saved)  # The next config must not find its result there.
        return Outputs(written | finished, not by_kernel and not finished, is_hidden, (*grid, 1, 1)[:3])

    def _snapshot(self, but: set[Buffer] | None = None) -> dict[Buffer, torch.Tensor]:
        return {buffer: buffer.live.clone() for buffer in self.sandbox.changed() if buffer not in (but or ())}


def _as_if_compiled(error: InterpreterError) -> Exception:
    """A `tl.static_assert` rules out one config, but the interpreter raises it like any other error."""
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    is_static = any("static_assert" in frame.name for frame in traceback.extract_tb(cause.__traceback__, -1))
    failure: Exception = CompileTimeAssertionFailure(None, None, str(cause)) if is_static else error
    return failure


def _summed_into(buffer: Buffer, workspace: torch.Tensor) -> dict[Buffer, torch.Tensor]:
    """The output that a workspace stands for, if it is a stack of tensors like the output, as in split-K."""
    shape = buffer.live.shape
    if workspace.numel() % shape.numel() or workspace.shape[-1:] != shape[-1:]:
        return {}
    wide = torch.float64 if workspace.is_floating_point() else torch.int64
    return {buffer: workspace.to(wide).reshape(-1, *shape).sum(0).to(buffer.dtype).view(buffer.live.dtype)}


def _fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(value) if isinstance(value, list) else value for name, value in fields.items()}
