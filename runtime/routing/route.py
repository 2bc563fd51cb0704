"""Routed calls: `matmul(a, b, config=Route("eager"))` runs our kernel or raises `Declined`, and never compiles.

Token counts are rounded up into buckets, each with one choice and one config. So a new count needs no lookup, and its
first call is already the recorded one.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from triton import knobs

from warptune._buckets import bucket_end
from warptune.errors import InvalidInput
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.problems import parse_problem, problem_fields
from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.records import INTERPRETER, Answer, Config, Device, Problem
from warptune.runtime.bounded_cache import BoundedCache
from warptune.runtime.lookup.resolver import configs, registry
from warptune.runtime.lookup.snapshot_file import Choice, Setting, Snapshot
from warptune.runtime.lookup.sources import log
from warptune.runtime.ops.launch_recorder import Tensors, load_only
from warptune.runtime.ops.op import Op, Planner, SignatureState, forget_signatures, needs_dispatcher
from warptune.runtime.routing.background import Background, Reply, Request
from warptune.runtime.routing.dry_run import Call, NotBuilt, never_compiling
from warptune.runtime.routing.rule import choose, mode, nothing_tuned

TRACED = "it is traced, has a tensor subclass, or runs under a mode"
BUILDING = "it is being built"
LISTED = "its problem is being listed"
_MOST_BUCKETS = 16_384


class Declined(Exception):
    """PyTorch's op is to run. It is final if the same call would be declined again."""

    def __init__(self, reason: str, is_final: bool = True) -> None:
        self.reason, self.is_final = reason, is_final


@dataclass
class _Bucket:
    """It has a config if ours is to run, and a refusal if not. With neither, the builder process has yet to reply."""

    fields: Problem
    config: Config | None = None
    refusal: str | None = None
    is_building: bool = False
    waits: bool = False

    def refuse(self, reason: str, is_hopeless: bool = False) -> None:
        verdicts.add(reason)
        if is_hopeless:
            hopeless.add(reason)
        self.refusal = reason

    def decide(self, choice: Choice, answer: Answer) -> None:
        if choice.ours:
            self.config = answer.config
        else:
            self.refuse(choice.reason, choice.reason == nothing_tuned(choice.device))


@dataclass
class _Notes:
    """Of one signature."""

    bucket: _Bucket
    fields: Problem
    was_built: bool = False
    refusal: str | None = None


_buckets: BoundedCache[tuple[object, ...], _Bucket] = BoundedCache(_MOST_BUCKETS)
# For callers: final refusals by keys of their own, which are cheaper than a signature, and other things they learnt.
remembered: BoundedCache[tuple[object, ...], Any] = BoundedCache(_MOST_BUCKETS)
# It changes where callers must forget what they remember elsewhere.
epoch = 0
# The reasons of refusals that hold for a whole bucket, and those of them that hold for a whole device.
verdicts: set[str] = set()
hopeless: set[str | None] = set()
listeners: list[Callable[[str, Problem], None]] = []
_running: list[Background] = []
_starting = threading.Lock()
os.register_at_fork(after_in_child=_running.clear)


@dataclass(frozen=True, eq=False)
class Route(Planner):
    """For calls that need no gradient. `counts` names the fields that change from call to call.

    With `waits` it looks up and builds in this thread, and so declines a problem always or never.
    """

    setting: Setting
    counts: tuple[str, ...] = ("m", "q_len", "kv_len")
    waits: bool = False

    def __call__(self, op: Op, tensors: Tensors, options: tuple[Any, ...]) -> list[torch.Tensor]:
        if needs_dispatcher(tensors) or forward_ad._current_level >= 0:
            if is_listed_on_meta(tensors[0]):
                raise Declined(str(self._notes(op, tensors, options, INTERPRETER_DEVICE).bucket.refusal))
            if not _only_sets_the_device():
                raise Declined(TRACED, is_final=False)
            with torch._C.DisableTorchFunction():
                return self(op, tensors, options)
        known, addresses = op.state_of(tensors, (*options, self))
        if known.replay and (outputs := known.replay(addresses)):
            return outputs
        if known.replay:
            with torch.cuda.device_of(tensors[0]):  # type: ignore[no-untyped-call]  # A replay is for the current GPU.
                return known.replay(addresses) or op.run_launcher(known, tensors, (*options, None))
        if known.is_recorded:
            if self.setting != "compiled":
                raise Declined("it has to copy an operand, which takes the host longer than PyTorch's op")
            return op.run_launcher(known, tensors, (*options, None))
        launch = partial(op.run_launcher, known, tensors, (*options, None))
        return self._when_built(op, known, tensors, options, device_of(tensors[0]), launch)  # type: ignore[arg-type]

    def probing(self, like: torch.Tensor) -> Any:
        """A `config` that asks about `meta` tensors, for this tensor's device."""
        return Probe(self, device_of(like))

    def bucket_of(self, op: Op, tensors: Tensors, options: tuple[Any, ...], device: Device) -> _Bucket:
        """Of such `meta` tensors. A route that waits has then chosen, and has built nothing."""
        return self._notes(op, tensors, options, device).bucket

    def _when_built(
        self,
        op: Op,
        known: SignatureState,
        tensors: Tensors,
        options: tuple[Any, ...],
        device: Device,
        launch: Callable[[], list[torch.Tensor]],
    ) -> list[torch.Tensor]:
        if known.notes is None:
            known.notes = self._notes(op, tensors, options, device)
        notes, bucket = known.notes, known.notes.bucket
        if refusal := notes.refusal or bucket.refusal:
            raise Declined(refusal)
        if bucket.config is None or (bucket.is_building and not self.waits):
            raise Declined(BUILDING, is_final=False)
        if known.plan is None:
            kernel = registry().get(op.name)
            if reason := kernel.rejects(problem := parse_problem(kernel, notes.fields), bucket.config, device):
                if notes.fields != bucket.fields:  # As with multicast, which needs an even number of tiles.
                    notes.bucket = self._bucket(notes.fields, op, tensors, options, device)
                    return self._when_built(op, known, tensors, options, device, launch)
                notes.refusal = f"its config does not fit it: {reason}"
                raise Declined(notes.refusal)
            known.plan = problem, bucket.config
        guard: AbstractContextManager[None] = nullcontext() if self.waits or bucket.waits else never_compiling()
        try:
            with guard:
                return launch()
        except NotBuilt:
            if notes.was_built:
                notes.refusal = "Triton's cache does not give back what was built"
                raise Declined(notes.refusal) from None
            notes.was_built = True
            self._ask(bucket, Call.of(op, tensors, options, device))
            raise Declined(BUILDING, is_final=False) from None

    def _notes(self, op: Op, tensors: Tensors, options: tuple[Any, ...], device: Device) -> _Notes:
        try:
            op.check_types(tensors)
            if len({each.device for each in tensors if each is not None}) > 1 and not is_listed_on_meta(tensors[0]):
                raise InvalidInput("its tensors are on several devices")
            if (call := op.arrange(op.outputs(tensors, *options), tensors, *options)) is None:
                raise InvalidInput("it is empty")
            if listeners:
                problem = problem_fields(parse_problem(registry().get(op.name), call.fields))
                for listener in listeners:
                    listener(op.name, problem)
                raise Declined(LISTED, is_final=False)
            exact: dict[str, Any] = call.fields
            fields = exact | {name: bucket_end(op.name, name, exact[name]) for name in self.counts if name in exact}
            if self._key(fields, op, device) not in _buckets:
                parse_problem(registry().get(op.name), fields)
        except InvalidInput as error:
            (refused := _Bucket({})).refuse(str(error))
            return _Notes(refused, {})
        return _Notes(self._bucket(fields, op, tensors, options, device), call.fields)

    def _key(self, fields: Problem, op: Op, device: Device) -> tuple[object, ...]:
        return op, device.name, self.setting, *fields.items()

    def _bucket(self, fields: Problem, op: Op, tensors: Tensors, options: tuple[Any, ...], device: Device) -> _Bucket:
        bucket = _buckets.get(key := self._key(fields, op, device))
        if bucket is None or (self.waits and not (bucket.config or bucket.refusal)):
            _buckets.put(key, bucket := self._opened(_Bucket(fields), Call.of(op, tensors, options, device)))
        return bucket

    def _opened(self, bucket: _Bucket, call: Call) -> _Bucket:
        name, device, asked = call.op, call.device, mode()
        if asked == "never":
            bucket.refuse("WARPTUNE_ROUTING is never", is_hopeless=True)
        elif device.name == INTERPRETER and not knobs.runtime.interpret:
            bucket.refuse("its tensors are not on a GPU", is_hopeless=True)
        elif (waits := knobs.runtime.interpret or self._must_repeat(name, bucket.fields, device)) or self.waits:
            bucket.decide(*choose(name, bucket.fields, device, self.setting))
            bucket.waits = waits
        else:
            self._ask(bucket, call)
        return bucket

    def _must_repeat(self, name: str, fields: Problem, device: Device) -> bool:
        """Whether every process must run the same kernel from its first call on, and so has to wait for it."""
        if torch.are_deterministic_algorithms_enabled():
            return True
        if not configs().pinned_choices:
            return False
        answer = configs().answer(registry().get(name), fields, device)[1]
        return configs().pinned_choice(answer, self.setting) is not None

    def _ask(self, bucket: _Bucket, call: Call) -> None:
        known = configs()

        def done(reply: Reply) -> None:
            if reply.fault:
                if remembered.get(key := ("fault", reply.fault)) is None:
                    remembered.put(key, True)
                    log.warning("PyTorch's op runs in place of %s %s: %s", call.op, bucket.fields, reply.fault)
                bucket.refuse(f"its build failed: {reply.fault}")
            elif reply.choice and reply.answer:
                known.note(reply.choice, reply.answer, call.device)
                bucket.decide(reply.choice, reply.answer)
            bucket.is_building = False

        bucket.is_building = True
        background().ask(Request(call, bucket.fields, self.setting, bucket.config), done)


@dataclass(frozen=True)
class Probe(Planner):
    """Takes `meta` tensors. It is declined where its route would be, and else loads the kernels and starts none."""

    route: Route
    device: Device

    def __call__(self, op: Op, tensors: Tensors, options: tuple[Any, ...]) -> list[torch.Tensor]:
        known, _ = op.state_of(tensors, (*options, self.device.name, self.route))

        def load() -> list[torch.Tensor]:
            if known.plan and not knobs.runtime.interpret:
                Call.of(op, tensors, options, self.device).dry_run(known.plan[1], load_only)
            return op.outputs(tensors, *options)

        return self.route._when_built(op, known, tensors, options, self.device, load)


def is_traced(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether a route would decline these tensors even if they needed no gradient."""
    with torch.no_grad(), torch._C.DisableTorchFunction() if _only_sets_the_device() else nullcontext():
        return needs_dispatcher(tuple(tensors)) or forward_ad._current_level >= 0


def is_listed_on_meta(tensor: torch.Tensor | None) -> bool:
    """A listing also takes the calls of a model that has no weights, under whatever mode runs it."""
    return bool(listeners) and type(tensor) is torch.Tensor and tensor.is_meta


def _only_sets_the_device() -> bool:
    modes = _get_current_function_mode_stack() if torch._C._is_torch_function_mode_enabled() else []  # type: ignore[no-untyped-call]
    return bool(modes) and all(isinstance(each, DeviceContext) for each in modes)


def background() -> Background:
    """The builder process, which starts at the first call."""
    with _starting:
        if not _running:
            known = configs()
            pinned = None if known.snapshot is None else Snapshot(known.snapshot, known.wrong_configs())
            _running.append(Background(pinned))
        return _running[0]


def wait_for_builds(timeout: float | None = None) -> bool:
    """Waits for the choices and builds that calls so far have asked for. False if `timeout` seconds pass first."""
    return all(each.wait(timeout) for each in _running)


def forget_choices() -> None:
    with _starting:
        while _running:
            _running.pop().close()
    _buckets.clear()
    _forget_calls()


def _forget_calls() -> None:
    global epoch
    epoch += 1
    remembered.clear()
    forget_signatures()


@contextmanager
def listing(listener: Callable[[str, Problem], None]) -> Iterator[None]:
    """Every routed call, of any thread, gives its kernel's name and problem to `listener`, and PyTorch's op runs.

    It needs no GPU.
    """
    listeners.append(listener)
    _forget_calls()
    try:
        yield
    finally:
        listeners.remove(listener)
