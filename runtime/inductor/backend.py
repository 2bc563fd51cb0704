"""The entry point: Inductor's `compile_fx` with our passes, and dependent launch for its own kernels."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor import config, custom_graph_pass
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from triton import knobs

from warptune.runtime.inductor.attention import route_attention, unbroadcast_masks
from warptune.runtime.inductor.choices import Choices
from warptune.runtime.inductor.matmuls import route_matmuls
from warptune.runtime.inductor.ops import NAMESPACE
from warptune.runtime.routing.route import wait_for_builds

_PDL = "triton.enable_pdl"
# It places a kernel's `griddepcontrol` instructions, from torch 2.11 on.
_PLACE_WAITS = getattr(TritonKernel, "_filter_pdl", None)


class _Pass(CustomGraphPass):
    def __init__(self, rewrite: Callable[[fx.Graph, Choices], None], choices: Choices, first: Any = None) -> None:
        self._rewrite, self._choices, self._first = rewrite, choices, first

    def __call__(self, graph: fx.Graph) -> None:
        if self._first:
            self._first(graph)
        self._rewrite(graph, self._choices)
        self._choices.save()

    def uuid(self) -> Any:
        if not self._first:
            return self._choices.key
        theirs = self._first.uuid() if isinstance(self._first, CustomGraphPass) else None
        return theirs and (self._choices.key, theirs)

    def after(self, theirs: Any) -> Any:
        """The program's own passes in this place run first. Only a newer torch takes several."""
        if listed := getattr(custom_graph_pass, "get_custom_graph_passes", None):
            return [*listed(theirs), self]
        return _Pass(self._rewrite, self._choices, theirs)


class _Backend:
    def __call__(
        self, module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None, **name: str
    ) -> Any:
        # Inductor would move Triton's cache, away from what `warmup` and our passes have had built.
        os.environ.setdefault("TRITON_CACHE_DIR", knobs.cache.dir)
        patches = torch._TorchCompileInductorWrapper(mode, options, None).config  # type: ignore[no-untyped-call]
        may_overlap = _PLACE_WAITS is not None and _PDL not in patches
        unbroadcast_masks(module)
        choices = Choices(module, may_overlap)
        rewrites: dict[str, Callable[[fx.Graph, Choices], None]] = {
            "joint_custom_post_pass": route_attention,
            "post_grad_custom_pre_pass": partial(_post_grad, may_overlap=may_overlap),
        }
        for place, rewrite in rewrites.items():
            patches[place] = _Pass(rewrite, choices).after(patches.get(place, getattr(config, place)))
        region: Any = {"compile_region_name": name["name"]} if name else {}
        return compile_fx(module, inputs, _compile_graph, patches, **region)

    def reset(self) -> None:
        """For `torch.compiler.reset`."""
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


backend = _Backend()


def _post_grad(graph: fx.Graph, choices: Choices, may_overlap: bool) -> None:
    route_matmuls(graph, choices)
    has_ours = any(getattr(node.target, "namespace", None) == NAMESPACE for node in graph.nodes)
    # Only in CUDA graphs, as the host takes longer to start such kernels. `_compile_graph` puts it back.
    if has_ours and may_overlap and config.triton.cudagraphs:
        config.triton.enable_pdl = True


def _compile_graph(*arguments: Any, **options: Any) -> Any:
    restored = {_PDL: config.triton.enable_pdl} if _PLACE_WAITS else {}
    with config.patch(restored), mock.patch.object(TritonKernel, "_filter_pdl", _wait_first, create=True):
        compiled = compile_fx_inner(*arguments, **options)
    wait_for_builds()
    return compiled


def _wait_first(kernel: Any, body: Any) -> None:
    """Under dependent launch a kernel of Inductor's starts by waiting for the one before it, then lets the next start.

    Left alone it would read its random seed before any wait, and let the next kernel start only after its last load.
    """
    _PLACE_WAITS(kernel, body)  # type: ignore[misc]
    if kernel._enable_pdl_codegen():
        first = [kernel.GDC_WAIT, kernel.GDC_LAUNCH]
        body._lines = first + [line for line in body._lines if not (isinstance(line, str) and line.strip() in first)]
