"""FlashAttention-2's interface, which has another name for the page table."""

import flash_attn_interface


def flash_attn_with_kvcache(q, k, v, *, block_table=None, **options):
    return flash_attn_interface.flash_attn_with_kvcache(q, k, v, page_table=block_table, **options)
