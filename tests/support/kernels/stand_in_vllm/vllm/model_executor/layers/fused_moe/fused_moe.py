import triton
import triton.language as tl
from vllm.platforms import current_platform


@triton.jit
def span(index, SIZE: tl.constexpr):
    return index * SIZE + tl.arange(0, SIZE)


# fmt: off
@triton.jit
def fused_moe_kernel(
    a_ptr, b_ptr, b_desc, c_ptr, b_bias_ptr, a_scale_ptr, b_scale_ptr,
    topk_weights_ptr, sorted_token_ids_ptr, expert_ids_ptr, num_tokens_post_padded_ptr, a_desc,
    N, K, EM, num_valid_tokens,
    stride_am, stride_ak, stride_be, stride_bk, stride_bn, stride_cm, stride_cn,
    stride_asm, stride_ask, stride_bse, stride_bsk, stride_bsn, stride_bbe, stride_bbn,
    group_n: tl.constexpr, group_k: tl.constexpr, naive_block_assignment: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_N: tl.constexpr, BLOCK_SIZE_K: tl.constexpr, GROUP_SIZE_M: tl.constexpr,
    SPLIT_K: tl.constexpr, MUL_ROUTED_WEIGHT: tl.constexpr, top_k: tl.constexpr, compute_type: tl.constexpr,
    use_fp8_w8a8: tl.constexpr, use_int8_w8a8: tl.constexpr, use_int8_w8a16: tl.constexpr,
    per_channel_quant: tl.constexpr, per_out_ch_quant: tl.constexpr, HAS_BIAS: tl.constexpr, SWAP_AB: tl.constexpr,
    USE_TD: tl.constexpr, USE_TMA_B: tl.constexpr, USE_TMA_A: tl.constexpr, C_IS_SORTED: tl.constexpr,
):
    # fmt: on
    blocks = tl.cdiv(EM, BLOCK_SIZE_M)
    block, strip = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    if block * BLOCK_SIZE_M < tl.load(num_tokens_post_padded_ptr):
        if naive_block_assignment:
            slots = block + num_valid_tokens * tl.arange(0, BLOCK_SIZE_M)[:, None]
        else:
            slots = tl.load(sorted_token_ids_ptr + span(block, BLOCK_SIZE_M))[:, None]
        expert, columns = tl.load(expert_ids_ptr + block), span(strip, BLOCK_SIZE_N)[None, :]
        rows, real, inside = slots // top_k, slots < num_valid_tokens, columns < N
        total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_SIZE_K)):
            depth = span(step, BLOCK_SIZE_K)
            a = tl.load(a_ptr + rows * stride_am + depth[None, :] * stride_ak, real & (depth[None, :] < K), 0.0)
            if USE_TMA_B:
                b = b_desc.load([expert, strip * BLOCK_SIZE_N, step * BLOCK_SIZE_K])
                b = b.reshape(BLOCK_SIZE_N, BLOCK_SIZE_K).T
            else:
                place = expert * stride_be + depth[:, None] * stride_bk + columns * stride_bn
                b = tl.load(b_ptr + place, inside & (depth[:, None] < K), 0.0)
            part = tl.dot(a, b)
            if use_fp8_w8a8:
                group = step * BLOCK_SIZE_K // group_k
                part *= tl.load(a_scale_ptr + rows * stride_asm + group * stride_ask, real, 0.0)
                scales = b_scale_ptr + expert * stride_bse + group * stride_bsk
                part *= tl.load(scales + columns // group_n * stride_bsn, inside, 0.0)
            total += part
        if MUL_ROUTED_WEIGHT:
            total *= tl.load(topk_weights_ptr + slots, real, 0.0)
        tl.store(c_ptr + slots * stride_cm + columns * stride_cn, total.to(compute_type), real & inside)


def get_default_config(M, E, N, K, topk, dtype, block_shape=None):
    tile = {"BLOCK_SIZE_M": 16 if M <= E else 32, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": block_shape[1] if dtype else 32}
    return tile | {"GROUP_SIZE_M": 1, "SPLIT_K": 1, "num_warps": 4, "num_stages": 3 - current_platform.is_rocm()}
