"""Which tokens go to which experts, and the lists that tell vLLM's kernel so."""

from typing import NamedTuple

import torch

# With at most one slot for so many experts, vLLM gives each slot a block of its own and sorts nothing.
_SPARSITY = 4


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
