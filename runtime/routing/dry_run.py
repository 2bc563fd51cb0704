"""An op's call with no data, which another process can build, and the guard that keeps this one from compiling."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn, Self

import torch
from triton import knobs
from triton.compiler.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime import build

from warptune.kernels.common.repacking import LINE_BYTES
from warptune.kernels.core.launching import standing_in_for
from warptune.kernels.core.problems import parse_problem
from warptune.records import Config, Device
from warptune.runtime.lookup.resolver import registry
from warptune.runtime.ops.launch_recorder import Handler, Tensors, diverted, diverted_launches
from warptune.runtime.ops.op import OPS, Op


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int  # In elements, from a cache line.

    def without_data(self) -> torch.Tensor:
        span = self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return torch.empty(span, dtype=self.dtype, device="meta").as_strided(self.shape, self.strides, self.offset)


class Call(NamedTuple):
    """All that Triton specialises on."""

    op: str
    key: str  # In `OPS`.
    layouts: tuple[_Layout | None, ...]
    options: tuple[Any, ...]
    device: Device
    fp32_precision: str
    cache: str  # Triton's folder, which Inductor changes at its first kernel.

    @classmethod
    def of(cls, op: Op, tensors: Tensors, options: tuple[Any, ...], device: Device) -> Self:
        def layout(tensor: torch.Tensor) -> _Layout:
            offset = tensor.data_ptr() % LINE_BYTES // tensor.itemsize
            return _Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, offset)

        layouts = tuple(None if tensor is None else layout(tensor) for tensor in tensors)
        return cls(
            op.name, op.key, layouts, options, device, torch.backends.cuda.matmul.fp32_precision, knobs.cache.dir
        )

    def dry_run(self, config: Config, handle: Handler) -> None:
        """Its Triton launches go to `handle`. A config that does not fit it has none."""
        op, kernel = OPS[self.key], registry().get(self.op)
        tensors = [layout and layout.without_data() for layout in self.layouts]
        with standing_in_for(self.device), diverted_launches(handle):
            if call := op.arrange(op.outputs(tensors, *self.options), tensors, *self.options):
                problem = parse_problem(kernel, call.fields)
                if not kernel.rejects(problem, config, self.device):
                    kernel.launch(problem, config, call.out, *kernel.prepare(problem, config, *call.inputs))


class NotBuilt(BaseException):
    """Its argument names the build. It is no `Exception`, so that nothing on its way takes it for a failed one."""


@contextmanager
def never_compiling() -> Iterator[None]:
    """This thread may load what Triton's cache has, and gets `NotBuilt` where a compiler would start."""
    with (
        diverted(ASTSource, "make_ir", _refuse_kernel),
        diverted(GluonASTSource, "make_ir", _refuse_kernel),
        diverted(build, "_build", _refuse_host_stub),
    ):
        yield


def _refuse_kernel(usual: Any, source: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> NoReturn:
    raise NotBuilt(source.hash() + arguments[1].hash())


def _refuse_host_stub(usual: Any, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> NoReturn:
    raise NotBuilt(name)
