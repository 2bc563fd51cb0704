import triton
import triton.language as tl


# fmt: off
@triton.jit
def _w8a8_triton_block_scaled_mm(
    A, B, C, As, Bs, M, N, K, group_n, group_k,
    stride_am, stride_ak, stride_bk, stride_bn, stride_cm, stride_cn,
    stride_As_m, stride_As_k, stride_Bs_k, stride_Bs_n,
    BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_N: tl.constexpr, BLOCK_SIZE_K: tl.constexpr, GROUP_SIZE_M: tl.constexpr,
    A_LARGE: tl.constexpr, B_LARGE: tl.constexpr, C_LARGE: tl.constexpr,
):
    # fmt: on
    blocks = tl.cdiv(M, BLOCK_SIZE_M)
    rows = tl.program_id(0) % blocks * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)[:, None]
    columns = tl.program_id(0) // blocks * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N)[None, :]
    total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
    for start in range(0, K, BLOCK_SIZE_K):
        depth, group = start + tl.arange(0, BLOCK_SIZE_K), start // group_k
        a = tl.load(A + rows * stride_am + depth[None, :] * stride_ak, (rows < M) & (depth[None, :] < K), 0.0)
        b = tl.load(B + depth[:, None] * stride_bk + columns * stride_bn, (columns < N) & (depth[:, None] < K), 0.0)
        a_scales = tl.load(As + rows * stride_As_m + group * stride_As_k, rows < M, 0.0)
        b_scales = tl.load(Bs + group * stride_Bs_k + columns // group_n * stride_Bs_n, columns < N, 0.0)
        total += tl.dot(a, b) * a_scales * b_scales
    tl.store(C + rows * stride_cm + columns * stride_cn, total.to(C.dtype.element_ty), (rows < M) & (columns < N))
