"""An emulator of one SM. Triton's interpreter does not run Gluon, so a kernel's own Python runs on torch tensors.

The roles and the engines take turns in an order that the test chooses, so that a missing wait shows as a wrong result
or a deadlock. Memory starts as NaN, and a copy poisons its buffer as soon as it is started. A role stands for all its
warps. Layouts, and the barriers between a role's warps, are left to the tests that compile.
"""

import ast
import inspect
import threading
from collections import deque
from dataclasses import is_dataclass
from functools import cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace

import torch
import triton.language as tl
from support.emulator.values import OPERATIONS, Barrier, Descriptor, Memory, Pointer, integer, nothing, poison
from triton.runtime.jit import JITFunction

from warptune.kernels.scaled.formats.elements import bits_of


class Role(threading.Thread):
    """Runs only between `step` and its own next `pause`. It is itself the `threading.current_thread()` of its code."""

    def __init__(self, function, arguments, warps, program):
        super().__init__(daemon=True)
        self.program, self.has_waited_for_earlier = program, False
        self._work = lambda: function(*arguments)
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.ready, self.done, self.error = lambda: not self.done, False, None
        self.warps, self.stores, self.products, self.unfenced = warps, deque(), deque(), False
        self.start()

    def run(self):
        self._go.acquire()
        try:
            torch.set_num_threads(1)  # each role would start a pool of its own
            self._work()
            assert not self.stores, "a role ended while its stores were reading shared memory"
            assert not self.products, "a role ended under its products"
        except Exception as error:
            self.error = error
        self.ready, self.done = lambda: False, True
        self._stopped.release()

    def step(self):
        self._go.release()
        self._stopped.acquire()
        if self.error:
            raise self.error

    def pause(self, until=lambda: True):
        self.ready = until
        self._stopped.release()
        self._go.acquire()


class Engine(deque):
    """Work that was started and not waited for."""

    def ready(self):
        return bool(self)

    def step(self):
        self.popleft()()


class _Dialect(ast.NodeTransformer):
    """What Triton's language spells otherwise than Python and torch do."""

    def visit_ListComp(self, node):
        return ast.Call(ast.Name("tuple", ast.Load()), [self.generic_visit(node)], [])

    def visit_Attribute(self, node):
        spelling = {"numel": "({}).shape.numel()", "primitive_bitwidth": "8 * ({}).itemsize"}.get(node.attr)
        if spelling is None:
            return self.generic_visit(node)
        return ast.parse(spelling.format(ast.unparse(node.value)), mode="eval").body


@cache
def _code_of(function):
    lines, first = inspect.getsourcelines(function)
    tree = ast.fix_missing_locations(_Dialect().visit(ast.parse("".join(lines))))
    module = compile(ast.increment_lineno(tree, first - 1), function.__code__.co_filename, "exec")
    return next(each for each in module.co_consts if isinstance(each, CodeType) and each.co_name == function.__name__)


class Emulator:
    """Stands in for `kernel`. The first of `priorities` that can go on does: a role's number, or an engine's name.

    A subclass names its `engines`, and adds its architecture's instructions in `builtins`.
    """

    engines = ("copies",)

    def __init__(self, kernel, priorities):
        self._priorities, self._engines = priorities, {name: Engine() for name in self.engines}
        self._started = self._programs = self._warps = 0
        self._cluster, self._cluster_size = [], 1  # each program's roles
        self._modules, self._builtins = {}, self.builtins()
        self._kernel = self._lowered(kernel)

    def __getitem__(self, grid):
        def launch(*arguments, num_warps, **options):
            self._cluster_size, self._warps, threads = self.cluster_size(arguments), num_warps, torch.get_num_threads()
            (clusters,) = grid
            self._programs = clusters * self._cluster_size
            try:
                for program in range(self._programs):
                    self._started = program
                    self.run_program(*map(self._argument, arguments))
            finally:
                torch.set_num_threads(threads)

        return launch

    @property
    def _program(self):
        return getattr(threading.current_thread(), "program", self._started)

    def cluster_size(self, arguments):
        return 1

    def run_program(self, *arguments):
        self._kernel(*arguments)

    def builtins(self):
        """What the kernel's modules find under these names."""
        language = SimpleNamespace(
            **OPERATIONS, warp_specialize=self._warp_specialize, allocate_shared_memory=allocate, num_ctas=lambda: 1,
            program_id=lambda axis: integer(self._program),
            num_programs=lambda axis: integer(self._programs if axis == 0 else 1),
        )  # fmt: skip
        mbarrier = SimpleNamespace(
            MBarrierLayout=nothing, init=Barrier.init, wait=wait_for_phase, arrive=_arrive,
            expect=lambda barrier, size: barrier.arrive(1, size),
        )  # fmt: skip
        return {
            "gl": language, "tl": language, "mbarrier": mbarrier, "tma_load": self._load, "tma_store": _store,
            "let_later_start": nothing, "wait_for_earlier": _wait_for_earlier,
        }  # fmt: skip

    def _argument(self, given):
        if isinstance(given, tl.constexpr):
            return self._argument(given.value)
        if hasattr(given, "block_shape"):
            return Descriptor(given)
        if is_dataclass(given):
            return SimpleNamespace(**{name: self._argument(field) for name, field in vars(given).items()})
        if isinstance(given, tuple):
            parts = [self._argument(part) for part in given]
            assert Descriptor not in map(type, parts), "Triton 3.6 launches no descriptor in a tuple"
            return getattr(given, "_make", tuple)(parts)
        return Pointer.to(given) if isinstance(given, torch.Tensor) else self._lowered(given)

    def _lowered(self, thing):
        if isinstance(thing, tl.constexpr):
            return thing.value
        if isinstance(thing, JITFunction) and not thing.fn.__module__.startswith("triton."):
            return FunctionType(_code_of(thing.fn), self._scope(thing.fn.__globals__), argdefs=thing.fn.__defaults__)
        if isinstance(thing, ModuleType):
            return SimpleNamespace(**self._scope(vars(thing))) if thing.__name__.startswith("warptune") else thing
        return thing

    def _scope(self, names):
        if names["__name__"] not in self._modules:
            scope = self._modules[names["__name__"]] = {"range": self._builtins.get("range", _range)}
            scope.update({name: self._builtins.get(name) or self._lowered(thing) for name, thing in names.items()})
        return self._modules[names["__name__"]]

    def _warp_specialize(self, roles, warps, registers):
        """A cluster's programs run together, the first as far ahead as it can get."""
        counts = self._warps, *warps
        self._cluster.append([Role(*role, count, self._program) for role, count in zip(roles, counts, strict=True)])
        if len(self._cluster) < self._cluster_size:
            return
        order = [*self._priorities, *range(len(roles))]
        actors = [dict(enumerate(own)) | self._engines for own in self._cluster]
        actors = [own[name] for own in actors for name in order if name in own]
        while not all(role.done for own in self._cluster for role in own):
            ready = next((actor for actor in actors if actor.ready()), None)
            assert ready is not None, "deadlock"
            ready.step()
        self._cluster = []
        for name, engine in self._engines.items():
            assert not engine, f"the program ended under its {name}"

    def _load(self, source, corner, barrier, buffer):
        inside, held = source.overlap(corner, buffer)

        def land():
            bits_of(buffer.data).zero_()
            held.copy_(inside)
            barrier.arrive(0, -source.block_type.nbytes)

        poison(buffer.data)
        self._engines["copies"].append(land)


def allocate(dtype, shape, layout):
    if dtype == torch.int64:
        barriers = [Barrier() for _ in range(shape[0])]
        return SimpleNamespace(shape=shape, index=barriers.__getitem__)
    return Memory(poison(torch.empty(shape, dtype=dtype)))


def _range(*limits):
    return map(integer, range(*map(int, limits)))


def wait_for_phase(barrier, parity):
    parity = int(parity)
    threading.current_thread().pause(lambda: barrier.phase % 2 != parity)
    barrier.waited_for = barrier.phase


def _wait_for_earlier():
    threading.current_thread().has_waited_for_earlier = True


def _arrive(barrier):
    barrier.arrive()
    threading.current_thread().pause()


def _store(target, corner, buffer):
    role = threading.current_thread()
    assert not role.unfenced, "TMA would read shared memory that was written with no fence since"
    assert min(corner) >= 0, "a TMA store cannot start outside its tensor"
    role.stores.append(target.overlap(corner, buffer))


def _store_wait(pending):
    stores = threading.current_thread().stores
    while len(stores) > pending:
        inside, held = stores.popleft()
        inside.copy_(held)


def _fence():
    threading.current_thread().unfenced = False


# What the `hopper` and `blackwell` modules have in common.
ASYNC_PROXY = {"tma": SimpleNamespace(store_wait=_store_wait), "fence_async_shared": _fence}
