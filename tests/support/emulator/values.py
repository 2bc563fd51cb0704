"""What a kernel handles on the emulator: values, pointers, shared memory, barriers and descriptors."""

import math
import threading
from types import SimpleNamespace

import torch
import triton.language as tl

_TMA_ALIGNMENT = 16


class Value(torch.Tensor):
    """Triton's values never change, and its integers divide as C's do."""

    type = SimpleNamespace(layout=None)

    def __iadd__(self, other):
        return self + other

    def __imul__(self, other):
        return self * other

    def __floordiv__(self, other):
        return torch.div(self, other, rounding_mode="trunc")

    def __mod__(self, other):
        return torch.fmod(self, other)

    def to(self, *arguments, bitcast=False, **options):
        if arguments == (torch.uint32,):  # which torch cannot compare
            return self.long() & 0xFFFFFFFF
        return self.view(*arguments) if bitcast else super().to(*arguments, **options)

    def split(self):
        return self.unbind(-1)


def value(data):
    return data if isinstance(data, Value) else torch.as_tensor(data).as_subclass(Value)


def integer(number):
    return value(torch.tensor(number, dtype=torch.int32))


def _operand(data):
    return integer(data) if isinstance(data, int) else value(data)


def poison(data):
    if data.dtype in (torch.uint8, torch.float8_e4m3fn, torch.float4_e2m1fn_x2):
        data.view(torch.uint8).fill_(255)  # NaN as an e4m3 and as an e8m0
        return data
    return data.fill_(math.nan if data.is_floating_point() else -(2**30))


def nothing(*arguments, **options):
    return None


class Memory:
    """Shared or tensor memory."""

    type = None

    def __init__(self, data):
        self.data, self.shape, self.dtype = data, data.shape, data.dtype

    def index(self, index):
        assert 0 <= int(index) < len(self.data)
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
        threading.current_thread().unfenced = True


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
    """Its axes may overlap and its base may be shifted, but no block may reach outside its tensor."""

    def __init__(self, given):
        tensor = getattr(given.base, "tensor", given.base)
        self._memory, self._shape, self._strides = Pointer.to(tensor).data, given.shape, given.strides
        self._start = (given.base.data_ptr() - tensor.data_ptr()) // tensor.itemsize
        self.dtype, self.layout, self.block_shape = tensor.dtype, None, given.block_shape
        nbytes = math.prod(given.block_shape) * self.dtype.itemsize
        self.block_type = SimpleNamespace(shape=given.block_shape, nbytes=nbytes)
        assert all(map(self._aligned, (self._start, *given.strides[:-1], given.block_shape[-1])))
        assert max(given.block_shape) <= 256

    def _aligned(self, elements):
        return elements * self.dtype.itemsize % _TMA_ALIGNMENT == 0

    def overlap(self, corner, buffer):
        """What a block at `corner` covers of the tensor, and the same part of the buffer."""
        start, held, corner = self._start, buffer.data, list(map(int, corner))
        assert list(held.shape) == list(self.block_shape)
        assert self._aligned(corner[-1]), "a block must start on 16 bytes"
        for axis, first in enumerate(corner):
            low, high = max(first, 0), min(first + held.shape[axis], self._shape[axis])
            if high <= low:
                return torch.empty(0), torch.empty(0)
            start, held = start + low * self._strides[axis], held.narrow(axis, low - first, high - low)
        last = start + sum((size - 1) * stride for size, stride in zip(held.shape, self._strides, strict=True))
        assert 0 <= start <= last < len(self._memory), "a block outside its tensor"
        return self._memory[start:].as_strided(held.shape, self._strides), held


class Pointer:
    """It reaches from a tensor's first element to its last, and no further."""

    def __init__(self, tensor, data, offset):
        self.tensor, self.data, self.offset = tensor, data, offset

    @property
    def dtype(self):
        return SimpleNamespace(element_ty=self.data.dtype)

    @classmethod
    def to(cls, tensor):
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(tensor, tensor.as_strided([span], [1]), torch.tensor(0))

    def __add__(self, offset):
        return Pointer(self.tensor, self.data, self.offset + torch.as_tensor(offset).as_subclass(torch.Tensor).long())

    def __getitem__(self, index):
        return Pointer(self.tensor, self.data, self.offset[index])

    def __sub__(self, offset):
        return self + -offset

    def load(self, mask=True, other=None, cache_modifier=None):
        """What is masked is undefined, unless `other` is given."""
        offsets, mask = self._reached(mask)
        values = torch.empty(mask.shape, dtype=self.data.dtype)
        values = poison(values) if other is None else values.fill_(other)
        return value(values.masked_scatter_(mask, self.data[offsets]))

    def store(self, values, mask=True):
        offsets, mask = self._reached(mask)
        self.data[offsets] = value(values).expand(mask.shape)[mask].to(self.data.dtype)

    def atomic_add(self, amount, mask=True, sem=None):
        self.store((before := self.load(mask)) + amount, mask)
        return before

    def _reached(self, mask):
        mask = True if mask is None else mask
        offsets, mask = torch.broadcast_tensors(self.offset, torch.as_tensor(mask).as_subclass(torch.Tensor))
        offsets = offsets[mask]
        assert ((offsets >= 0) & (offsets < len(self.data))).all(), "an access outside its tensor"
        return offsets, mask


def _assume(condition):
    assert condition


def _multiple_of(pointer, size):
    address = pointer.data.data_ptr() + int(pointer.offset) * pointer.data.itemsize
    assert address % size == 0, "the compiler is promised an alignment that does not hold"
    return pointer


def _fma(a, b, c):
    return (a.double() * b.double() + c.double()).float()  # the product is not rounded


def _maximum(a, b, propagate_nan=tl.PropagateNan.NONE):
    return (torch.maximum if propagate_nan == tl.PropagateNan.ALL else torch.fmax)(_operand(a), _operand(b))


def _scan(values, axis, combine):
    totals = list(values.as_subclass(torch.Tensor).unbind(axis))
    for place in range(1, len(totals)):
        totals[place] = combine(totals[place - 1], totals[place])
    return value(torch.stack(totals, axis))


_LAYOUTS = "SliceLayout", "BlockedLayout", "NVMMADistributedLayout", "DotOperandLayout", "SwizzledSharedLayout"

# The part of `gl` and `tl` that needs no state.
OPERATIONS = dict.fromkeys(_LAYOUTS, nothing) | {
    "float32": torch.float32,
    "int32": torch.int32,
    "uint32": torch.uint32,
    "int64": torch.int64,
    "constexpr": None,
    "static_range": range,
    "num_warps": nothing,
    "debug_barrier": nothing,
    "assume": _assume,
    "multiple_of": _multiple_of,
    "convert_layout": lambda data, *_, **__: data,
    "cast": lambda data, dtype: value(data).to(dtype),
    "load": Pointer.load,
    "store": Pointer.store,
    "atomic_add": Pointer.atomic_add,
    "cdiv": lambda size, block: (size + block - 1) // block,
    "arange": lambda first, end, layout=None: value(torch.arange(first, end, dtype=torch.int32)),
    "zeros": lambda shape, dtype, layout=None: value(torch.zeros(shape, dtype=dtype)),
    "full": lambda shape, fill, dtype, layout=None: value(torch.full(shape, fill, dtype=dtype)),
    "where": lambda chosen, a, b: torch.where(value(chosen), a, b),
    "minimum": lambda a, b: torch.fmin(_operand(a), _operand(b)),
    "maximum": _maximum,
    "PropagateNan": tl.PropagateNan,
    "join": lambda a, b: torch.stack((a, b), -1),
    "max": torch.amax,
    "sum": lambda values, axis: values.sum(axis, dtype=values.dtype),
    "associative_scan": _scan,
    "fma": lambda a, b, c: _fma(*map(_operand, (a, b, c))),
    "exp2": torch.exp2,
    "log2": torch.log2,
    "rsqrt": torch.rsqrt,
    "abs": torch.abs,
    "sigmoid": torch.sigmoid,
}
