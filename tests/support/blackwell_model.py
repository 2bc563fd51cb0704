"""A model of one Blackwell SM, on which a Gluon kernel's own Python runs with torch tensors for values.

The roles, the copy engine and the matrix unit take turns in an order that the test chooses, so that a missing wait
shows as a wrong result or a deadlock. Memory starts as NaN, and a copy spoils its buffer as soon as it is started.
Layouts are left to the tests that compile.
"""

import math
import threading
from collections import deque
from dataclasses import is_dataclass
from types import FunctionType, ModuleType, SimpleNamespace

import torch
import triton.language as tl
from triton.runtime.jit import JITFunction


class Value(torch.Tensor):
    type = SimpleNamespace(layout=None)

    def __iadd__(self, other):
        return self + other  # Triton's values never change


def value(data):
    return torch.as_tensor(data).as_subclass(Value)


class Memory:
    """Shared or tensor memory."""

    type = None

    def __init__(self, data):
        self.data, self.shape = data, data.shape

    def index(self, index):
        assert 0 <= index < len(self.data)
        return Memory(self.data[int(index)])

    def slice(self, first, count):
        return Memory(self.data.narrow(1, first, count))

    def reshape(self, shape):
        return Memory(self.data.view(shape))

    def permute(self, order):
        return Memory(self.data.permute(order))

    def reinterpret(self, dtype, shape, layout):
        return Memory(self.data.view(dtype).view(shape))

    _reinterpret = reinterpret

    def load(self, layout):
        return value(self.data.clone())

    def store(self, values):
        assert (values.shape, values.dtype) == (self.shape, self.data.dtype)
        self.data.copy_(values)


class Barrier:
    def __init__(self):
        self.count = self.pending = None
        self.bytes, self.phase, self.waited_for = 0, 0, 0

    def init(self, count):
        self.count = self.pending = count

    def arrive(self, arrivals=1, coming_bytes=0):
        assert self.waited_for == self.phase, "an arrival came before anyone saw the last phase end"
        self.pending, self.bytes = self.pending - arrivals, self.bytes + coming_bytes
        assert self.pending >= 0, "too many arrivals"
        if self.pending == self.bytes == 0:
            self.pending, self.phase = self.count, self.phase + 1


class Descriptor:
    def __init__(self, given):
        self.data = given.base.as_strided(given.shape, given.strides)
        self.dtype, self.layout = self.data.dtype, None
        nbytes = math.prod(given.block_shape) * self.dtype.itemsize
        self.block_type = SimpleNamespace(shape=given.block_shape, nbytes=nbytes)

    def overlap(self, corner, buffer):
        """What a block at `corner` covers of the tensor, and the same part of the buffer."""
        inside, held = self.data, buffer.data
        for axis, first in enumerate(corner):
            low, high = max(first, 0), min(first + held.shape[axis], inside.shape[axis])
            if high <= low:
                return torch.empty(0), torch.empty(0)
            inside, held = inside.narrow(axis, low, high - low), held.narrow(axis, low - first, high - low)
        return inside, held


class Pointer:
    def __init__(self, data, offset=0):
        self.data, self.offset = data.view(-1), offset

    def __add__(self, offset):
        return Pointer(self.data, self.offset + offset)

    def load(self):
        return value(self.data[self.offset])

    def store(self, values, mask):
        self.data[self.offset[mask]] = values[mask]


class Role(threading.Thread):
    """Runs only between `step` and its own next `pause`."""

    def __init__(self, function, arguments):
        super().__init__(daemon=True)
        self._work = lambda: function(*arguments)
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.ready, self.done, self.error, self.stores = lambda: not self.done, False, None, []
        self.start()

    def run(self):
        self._go.acquire()
        try:
            self._work()
            assert not self.stores, "a role ended while its stores were reading shared memory"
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


class Machine:
    """Stands in for `kernel`. The first of `favourites` that can go on does: a role's number, or an engine's name."""

    def __init__(self, kernel, favourites):
        self._favourites, self._copies, self._products = favourites, Engine(), Engine()
        self._program = self._programs = 0
        self._modules, self._builtins = {}, self._make_builtins()
        self._kernel = self._lowered(kernel)

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            (self._programs,) = grid
            for program in range(self._programs):
                self._program = program
                self._kernel(*map(_argument, arguments))

        return launch

    def _lowered(self, thing):
        if isinstance(thing, tl.constexpr):
            return thing.value
        if isinstance(thing, JITFunction) and thing.fn.__module__.startswith("warptune"):
            return FunctionType(thing.fn.__code__, self._scope(thing.fn.__globals__))
        if isinstance(thing, ModuleType):
            return SimpleNamespace(**self._scope(vars(thing))) if thing.__name__.startswith("warptune") else thing
        return thing

    def _scope(self, names):
        if names["__name__"] not in self._modules:
            scope = self._modules[names["__name__"]] = {}
            scope.update({name: self._builtins.get(name) or self._lowered(thing) for name, thing in names.items()})
        return self._modules[names["__name__"]]

    def _warp_specialize(self, roles, warps, registers):
        roles = [Role(*role) for role in roles]
        actors = dict(enumerate(roles)) | {"copies": self._copies, "products": self._products}
        while not all(role.done for role in roles):
            ready = [actors[name] for name in self._favourites if name in actors and actors[name].ready()]
            assert ready, "deadlock"
            ready[0].step()
        assert not self._copies, "the program ended under a copy"
        assert not self._products, "the program ended under a product or a commit"

    def _wait(self, barrier, parity):
        parity = int(parity)
        threading.current_thread().pause(lambda: barrier.phase % 2 != parity)
        barrier.waited_for = barrier.phase

    def _arrive(self, barrier):
        barrier.arrive()
        threading.current_thread().pause()

    def _load(self, source, corner, barrier, buffer):
        inside, held = source.overlap(list(map(int, corner)), buffer)

        def land():
            buffer.data.zero_()
            held.copy_(inside)
            barrier.arrive(0, -source.block_type.nbytes)

        buffer.data.fill_(math.nan)
        self._copies.append(land)

    def _store(self, target, corner, buffer):
        threading.current_thread().stores.append(target.overlap(list(map(int, corner)), buffer))

    def _store_wait(self, pending):
        stores = threading.current_thread().stores
        while len(stores) > pending:
            inside, held = stores.pop(0)
            inside.copy_(held)

    def _multiply(self, a, b, total, use_acc):
        adds = float(use_acc)
        self._products.append(lambda: total.data.addmm_(a.data.float(), b.data.float(), beta=adds))

    def _make_builtins(self):
        def nothing(*arguments, **options):
            return None

        mbarrier = SimpleNamespace(
            MBarrierLayout=nothing, init=Barrier.init, wait=self._wait, arrive=self._arrive,
            expect=lambda barrier, size: barrier.arrive(1, size),
        )  # fmt: skip
        language = SimpleNamespace(
            float32=torch.float32, int32=torch.int32, int64=torch.int64, constexpr=None, static_range=range,
            program_id=lambda axis: value(self._program), num_programs=lambda axis: self._programs,
            num_ctas=lambda: 1, num_warps=nothing, SliceLayout=nothing, convert_layout=lambda data, *_, **__: data,
            allocate_shared_memory=_allocate, warp_specialize=self._warp_specialize,
            load=Pointer.load, store=Pointer.store, cdiv=lambda size, block: (size + block - 1) // block,
            arange=lambda first, end, layout: value(torch.arange(first, end)),
            zeros=lambda shape, dtype, layout: value(torch.zeros(shape, dtype=dtype)),
            where=lambda chosen, a, b: torch.where(value(chosen), a, b),
            minimum=lambda a, b: torch.fmin(value(a), value(b)), maximum=lambda a, b: torch.fmax(value(a), value(b)),
            max=torch.amax, sum=torch.sum, exp2=torch.exp2, log2=torch.log2,
        )  # fmt: skip
        blackwell = SimpleNamespace(
            mbarrier=mbarrier, tma=SimpleNamespace(store_wait=self._store_wait), fence_async_shared=nothing,
            allocate_tensor_memory=_allocate, TensorMemoryLayout=nothing, tcgen05_mma=self._multiply,
            tcgen05_commit=lambda barrier: self._products.append(barrier.arrive),
        )  # fmt: skip
        return {
            "gl": language, "tl": language, "blackwell": blackwell, "mbarrier": mbarrier,
            "tma_load": self._load, "tma_store": self._store, "tensor_memory_registers": nothing,
        }  # fmt: skip


def _allocate(dtype, shape, layout):
    if dtype == torch.int64:
        barriers = [Barrier() for _ in range(shape[0])]
        return SimpleNamespace(shape=shape, index=barriers.__getitem__)
    return Memory(torch.full(shape, math.nan, dtype=dtype))


def _argument(given):
    if isinstance(given, tl.constexpr):
        return _argument(given.value)
    if is_dataclass(given) and not hasattr(given, "block_shape"):
        return SimpleNamespace(**{name: _argument(field) for name, field in vars(given).items()})
    if hasattr(given, "block_shape"):
        return Descriptor(given)
    return Pointer(given) if isinstance(given, torch.Tensor) else given
