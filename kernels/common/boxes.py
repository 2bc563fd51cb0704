"""Kernels whose TMA boxes are set at launch, so that one build serves tiles of many sizes."""

import inspect
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import triton
from triton.experimental import gluon
from triton.runtime import driver

from warptune.kernels.common.assembler import reassemble
from warptune.kernels.common.constants import Constants, plain

# The first barrier, in the LLVM IR of a kernel that has its stages at the start of shared memory.
_FIRST_BARRIER = re.compile(r"mbarrier\.init(?!.*getelementptr).*ptr addrspace\(3\) (?:nonnull )?@global_smem[,)]")


def jit_with_boxes(function: Callable[..., None], first_size: str = "m") -> Any:
    """`gluon.jit` for a kernel with a parameter `BOXES`: the boxes of its first descriptors, but for their columns.

    A box is in the descriptor and not in the binary, so all values of `BOXES` share a build. Nor is the kernel
    specialised on its sizes, which are the parameters from `first_size` on. Under a `PLAN` with multicast, the grid
    counts clusters of two programs. One that is `reassembled` goes through `reassemble`.
    """
    names = [name for name in inspect.signature(function).parameters if name.islower()]
    return _BoxedFunction(function, do_not_specialize=names[names.index(first_size) :])


class _BoxedFunction(gluon._runtime.GluonJITFunction):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._builds: dict[tuple[object, ...], Any] = {}

    def create_binder(self) -> Any:
        binder = super().create_binder()
        self.compile = self._with_boxes
        return binder

    def _with_boxes(self, source: Any, **options: Any) -> "_BoxedBinary":
        place = (self.arg_names.index("BOXES"),)
        boxes, source.constants[place] = source.constants[place], None
        if (key := (driver.active.get_current_device(), source.hash(), repr(options))) not in self._builds:
            self._builds[key] = _built(source, options)
        return _BoxedBinary(self._builds[key], boxes)


class _BoxedBinary:
    """Stands for Triton's `CompiledKernel`. Only the host's launcher is its own.

    A model's token counts have a thousand sets of boxes, and a build holds megabytes of IR and a module on the GPU.
    """

    def __init__(self, build: Any, boxes: tuple[Any, ...]) -> None:
        descriptors = list(build.metadata.tensordesc_meta)
        for place, (box, descriptor) in enumerate(zip(boxes, descriptors, strict=False)):
            *_, rows, columns = block = descriptor["block_size"]
            if rows != 8:
                raise _unexpected(build, f"an operand's box is {block}")
            descriptors[place] = descriptor | {"block_size": [*(box if isinstance(box, tuple) else [box]), columns]}
        self._build, self.metadata = build, build.metadata._replace(tensordesc_meta=descriptors)

    def __getattr__(self, name: str) -> Any:
        # Python also comes here when `run` raises this. The build's own launcher has boxes of 8 rows, and would hang.
        if name in ("run", "_run", "_build"):
            raise AttributeError(name)
        return getattr(self._build, name)

    @cached_property
    def run(self) -> Any:
        self._build._init_handles()
        if isinstance(refusal := self._build.run, partial):  # A load failed before, and this raises its error again.
            refusal()
        return driver.active.launcher_cls(self._build.src, self.metadata)

    def _init_handles(self) -> None:
        _ = self.run


def _built(source: Any, options: dict[str, Any]) -> Any:
    binary = triton.compile(source, **options)
    if "llir" in binary.asm and not _FIRST_BARRIER.search(binary.asm["llir"]):
        raise _unexpected(binary, "the stages are not at the start of shared memory")
    ptx = binary.asm.get("ptx", "")
    if any(f".b8 {name}[128]" not in ptx for name in re.findall(r"mov\.b64 at, (\w+);", ptx)):
        raise _unexpected(binary, "its first parameters are not its descriptors")
    plan = next((each for each in source.constants.values() if isinstance(each, Constants)), None)
    if ptx and plain(getattr(plan, "reassembled", False)):
        reassemble(binary)
    tiling = plain(getattr(plan, "tiling", None))
    if tiling and plain(tiling.multicast) != "none":
        # Told to the launcher alone: the compiler would spread each tensor over the cluster.
        warps, _, *others = binary.packed_metadata
        binary.packed_metadata = warps, 2, *others
    return binary


def _unexpected(binary: Any, fault: str) -> RuntimeError:
    return RuntimeError(
        f"Triton {triton.__version__} built {binary.name} in a way that warptune does not know: {fault}"
    )
