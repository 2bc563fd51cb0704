"""Routes tokens to experts, and launches vLLM's MoE kernel with the arguments that vLLM would give it.

Its own launcher asks the GPU what it is, so a build's dry run would compile another variant than the one that runs.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from warptune.kernels import device_of
from warptune.kernels.engines.vllm.operands import Operand

# With at most one slot for so many experts, vLLM gives each slot a block of its own and sorts nothing.
_SPARSITY = 4
ARGUMENTS = """
    a_ptr b_ptr b_desc c_ptr b_bias_ptr a_scale_ptr b_scale_ptr
    topk_weights_ptr sorted_token_ids_ptr expert_ids_ptr num_tokens_post_padded_ptr a_desc
    N K EM num_valid_tokens
    stride_am stride_ak stride_be stride_bk stride_bn stride_cm stride_cn
    stride_asm stride_ask stride_bse stride_bsk stride_bsn stride_bbe stride_bbn
    group_n group_k naive_block_assignment BLOCK_SIZE_M BLOCK_SIZE_N BLOCK_SIZE_K GROUP_SIZE_M SPLIT_K
    MUL_ROUTED_WEIGHT top_k compute_type use_fp8_w8a8 use_int8_w8a8 use_int8_w8a16 per_channel_quant per_out_ch_quant
    HAS_BIAS SWAP_AB USE_TD USE_TMA_B USE_TMA_A C_IS_SORTED
"""
_UNUSED_FEATURES = """
    use_int8_w8a8 use_int8_w8a16 per_channel_quant per_out_ch_quant HAS_BIAS USE_TD USE_TMA_A C_IS_SORTED
"""
_TMA_TARGETS = ("sm_9", "sm_10")


class Assignment(NamedTuple):
    """A slot is one token at one of its experts."""

    # Sorted by expert, each expert's padded to whole blocks with the number of slots. None for a block to each slot.
    slots: torch.Tensor | None
    expert_of_block: torch.Tensor
    padded_rows: torch.Tensor


def random_routing(tokens: int, experts: int, top_k: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's distinct experts, all equally likely, and its weights for them."""
    if device.type == "meta":
        weights = torch.empty(tokens, top_k, device=device)
        return torch.empty(tokens, top_k, dtype=torch.int32, device=device), weights
    # Not the job's seed: the routing decides the time, and results of different jobs are compared.
    chance = torch.Generator().manual_seed(0)
    chosen = torch.rand(tokens, experts, generator=chance).topk(top_k).indices
    return chosen.to(device, torch.int32), torch.empty(tokens, top_k, device=device).uniform_(0.25, 1)


def assign(chosen: torch.Tensor, experts: int, block: int) -> Assignment:
    """The lists have the lengths that vLLM gives them, since the grid's size follows from those."""
    count, expert_of_slot = chosen.numel(), chosen.view(-1)
    if count * _SPARSITY <= experts:
        return Assignment(None, expert_of_slot, chosen.new_full((1,), count * block))
    room = min(count + experts * (block - 1), count * block)
    blocks = -(-room // block)
    if chosen.is_meta:
        return Assignment(chosen.new_empty(room), chosen.new_empty(blocks), chosen.new_empty(1))

    sorted_experts, order = expert_of_slot.long().sort(stable=True)
    rows = torch.bincount(sorted_experts, minlength=experts)
    padding = -rows % block
    places = torch.arange(count, device=chosen.device) + (padding.cumsum(0) - padding)[sorted_experts]
    slots, expert_of_block = chosen.new_full((room,), count), chosen.new_full((blocks,), -1)
    slots[places] = order.int()
    expert_of_block[places // block] = sorted_experts.int()
    return Assignment(slots, expert_of_block, (count + padding.sum()).int().view(1))


class Product(NamedTuple):
    activations: Operand
    weights: Operand
    scale_block: int
    # How many slots read each row of the activations.
    readers: int
    # What each slot's result is multiplied by.
    routing_weights: torch.Tensor | None


def launch_product(kernel: Any, config: Any, out: torch.Tensor, product: Product, assignment: Assignment) -> None:
    (a, a_scales), (b, b_scales) = product.activations, product.weights
    _, n, k = b.shape
    options = dict.fromkeys(_UNUSED_FEATURES.split(), False) | config | {"SPLIT_K": 1}
    block_m, block_n, may_use_tma = config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"], options.pop("USE_TMA", True)
    scale_strides, scale_block, swapped, descriptor = [0] * 5, product.scale_block, False, None
    if a_scales is not None and b_scales is not None:
        target = device_of(a).target
        block_k = options["BLOCK_SIZE_K"] = min(config["BLOCK_SIZE_K"], scale_block)
        along_n = b_scales.stride(1) if n > scale_block else 0
        scale_strides = [*a_scales.stride(), b_scales.stride(0), b_scales.stride(2), along_n]
        swapped = target == "sm_90" and block_m < 64 <= block_n
        if may_use_tma and target.startswith(_TMA_TARGETS) and n % block_n == k % block_k == 0:
            descriptor = TensorDescriptor.from_tensor(b, [1, block_n, block_k])

    slots = len(a) * product.readers
    rows = slots * block_m if assignment.slots is None else len(assignment.slots)
    kernel[(-(-rows // block_m) * -(-n // block_n),)](
        *(a, b, descriptor, out, None, a_scales, b_scales, product.routing_weights, *assignment, None),
        *(n, k, rows, slots),
        *(*a.stride(), b.stride(0), b.stride(2), b.stride(1), out.stride(1), out.stride(2), *scale_strides, 0, 0),
        group_n=scale_block,
        group_k=scale_block,
        naive_block_assignment=assignment.slots is None,
        MUL_ROUTED_WEIGHT=product.routing_weights is not None,
        top_k=product.readers,
        compute_type=tl.bfloat16 if out.dtype == torch.bfloat16 else tl.float16,
        use_fp8_w8a8=b_scales is not None,
        SWAP_AB=swapped,
        USE_TMA_B=descriptor is not None,
        **options,
    )
