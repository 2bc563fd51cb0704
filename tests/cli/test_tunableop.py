"""PyTorch's TunableOp files as problems."""

import itertools

import pytest
import torch

from warptune.cli._problems.tunableop import is_tunableop, tunableop_rows
from warptune.runtime.ops.matmul import _arrange

FP8 = "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn"
FP4 = "ScaledGemmTunableOp_Float4_e2m1fn_x2_Float4_e2m1fn_x2"
SIZES = {"m": 16, "n": 64, "k": 32}
UNTUNED = f"""\
GemmTunableOp_Half_TN,tn_64_16_32_ld_32_32_64
GemmTunableOp_double_NN,nn_8_8_8_ld_8_8_8
{FP8}_BFloat16_TN,tn_64_16_32_ld_32_32_64_rw_1_bias_None
GemmTunableOp_double_NN,nn_9_9_9_ld_9_9_9
"""


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ("GemmTunableOp_Half_TN,tn_64_16_32,Gemm_Rocblas_7,0.01", {"layout": "nt", "dtype": "float16"}),
        ("GemmTunableOp_BFloat16_NN,nn_64_16_32_ld_64_32_64", {"layout": "nn", "dtype": "bfloat16"}),
        ("GemmTunableOp_float_NT,nt_64_16_32_ld_64_16_64,Default,1", {"layout": "tn", "dtype": "float32"}),
        ("GemmTunableOp_tf32_TT,tt_64_16_32_ld_32_20_64", {"layout": "tt", "dtype": "tf32"}),
        ("GemmTunableOp_Half_TN,tn_64_16_32_ld_32_36_64", {"layout": "nt", "dtype": "float16", "aligned": False}),
        ("GemmTunableOp_Half_TN,tn_64_1_32_ld_32_33_64", {"m": 1, "layout": "nt", "dtype": "float16"}),
        ("GemmAndBiasTunableOp_Half_TN,tn_64_16_32_ld_32_32_64", {"layout": "nt", "dtype": "float16", "bias": True}),
        ("GemmStridedBatchedTunableOp_Half_NN,nn_64_16_32_B_1_ld_64_32_64", {"layout": "nn", "dtype": "float16"}),
    ],
)
def test_blas_order_becomes_ours(row, fields):
    assert list(tunableop_rows(row)) == [(1, ("matmul", SIZES | fields))]


@pytest.mark.parametrize(
    ("suffix", "bias"),
    [("", False), ("_ld_32_32_64_rw_0_bias_None", False), ("_ld_32_32_64_rw_1_bias_Half", True)],
)
def test_scaled_rows(suffix, bias):
    fields = {"layout": "nt", "format": "fp8_row", "out_dtype": "float16", "bias": bias}
    assert list(tunableop_rows(f"{FP8}_Half_TN,tn_64_16_32{suffix}")) == [(1, ("scaled_matmul", SIZES | fields))]


def cuda_row(op, scale_type, b_scaling, a_scaling, bias="None"):
    """As torch 2.15 and later write a scaled product."""
    operand = "Float8_e4m3fn" if op == FP8 else "Float4_e2m1fn_x2"
    types = f"a_{operand}_b_{operand}_c_Half_as_{scale_type}_bs_{scale_type}"
    return f"{op}_Half_TN,tn_64_16_32_ld_32_32_64_{types}_ast_{b_scaling}_bst_{a_scaling}_dscale_0_fast_1_bias_{bias}"


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        (cuda_row(FP8, "Float", 0, 0), {"format": "fp8_row"}),
        (cuda_row(FP8, "Float", 1, 1, "BFloat16"), {"format": "fp8_row", "bias": True}),
        (cuda_row(FP8, "Float", 5, 4), {"format": "fp8_block"}),
        (cuda_row(FP8, "Float8_e8m0fnu", 3, 3), {"format": "mxfp8"}),
        (cuda_row(FP4, "Float8_e8m0fnu", 3, 3), {"format": "mxfp4"}),
        (cuda_row(FP4, "Float8_e4m3fn", 2, 2), {"format": "nvfp4"}),
        (f"{FP8}_Half_TN,tn_64_16_32_ld_32_32_64_rw_0_bias_None_swz_1_1", {"format": "mxfp8", "swizzled": True}),
        (f"{FP4}_Half_TN,tn_64_16_32_ld_32_32_64_rw_0_bias_None", {"format": "mxfp4", "swizzled": False}),
    ],
)
def test_a_rows_scaling_gives_its_format(row, fields):
    usual = {"layout": "nt", "out_dtype": "float16", "bias": False}
    assert list(tunableop_rows(f"{row},Default,0.01")) == [(1, ("scaled_matmul", SIZES | usual | fields))]


@pytest.mark.parametrize(
    ("suffix", "fields"),
    [
        ("_act_GELU", {"bias": True, "epilogue": "gelu_tanh"}),
        ("_compute_bf16x9_r_act_RELU_bias_None", {"epilogue": "relu"}),
        ("_bias_None", {}),
    ],
)
def test_a_rows_activation_and_bias(suffix, fields):
    expected = SIZES | {"layout": "nt", "dtype": "float32"} | fields
    row = f"GemmAndBiasTunableOp_float_TN,tn_64_16_32_ld_32_32_64{suffix}"
    assert list(tunableop_rows(row)) == [(1, ("matmul", expected))]


def test_a_row_is_the_problem_that_the_op_asks_for_with_the_same_tensors():
    def stored(letter, rows, columns, padding):
        height, width = (columns, rows) if letter == "t" else (rows, columns)
        matrix = torch.empty(height, width + padding, dtype=torch.float16)[:, :width]
        return matrix.T if letter == "t" else matrix, width + padding

    for m, n, k, a_letter, b_letter, padding in itertools.product((1, 8), (1, 16), (1, 24), "nt", "nt", (0, 3, 8)):
        (a, lda), (b, ldb) = stored(a_letter, m, k, padding), stored(b_letter, k, n, padding)
        letters = b_letter + a_letter
        row = f"GemmTunableOp_Half_{letters.upper()},{letters}_{n}_{m}_{k}_ld_{ldb}_{lda}_{n}"
        [(_, (_, problem))] = tunableop_rows(row)
        asked = _arrange([a.new_empty(m, n)], (a, b, None, None, None), "none", None).fields
        assert (problem["layout"], problem.get("aligned", True)) == (asked["layout"], asked["aligned"]), row


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("GemmTunableOp_Half_TN,tn_64_*_32_ld_32_32_64,Default,0.01", "* stands for any"),
        ("GemmStridedBatchedTunableOp_Half_NN,nn_*_2_3_B_*_ld_*_3_*", "* stands for any"),
        ("GemmAndBiasTunableOp_Half_TN,tn_64_16_32_ld_32_32_64_act_SILU", "_act_silu are not known"),
        (cuda_row(FP8, "Float", 4, 4), "each 1×128 of A and each 1×128 of B"),
        (cuda_row(FP8, "Float8_e8m0fnu", 5, 4), "scales are float32"),
        (cuda_row(FP8, "Float8_e8m0fnu", 3, 3) + "_swz_SWIZZLE_MN_K4_SWIZZLE_MN_K4", "swizzle"),
        ("GemmTunableOp_c10::complex<float>_NN,nn_1_2_3", "matmul takes no c10::complex<float>"),
        ("GemmStridedBatchedTunableOp_Half_NN,nn_1_2_3_B_8_ld_1_3_1", "batched"),
        ("ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_Half_TN,tn_1_2_3", "both float8_e4m3fn"),
        (f"{FP8}_Float8_e4m3fn_TN,tn_1_2_3", "writes no float8_e4m3fn"),
        ("GemmTunableOp_Half_NN,nn_1_0_3", "empty"),
    ],
)
def test_a_row_with_no_kernel_gives_the_reason(row, reason):
    [(_, outcome)] = tunableop_rows(row)
    assert not isinstance(outcome, ValueError)
    assert reason in str(outcome)


def test_a_file_that_went_through_a_spreadsheet():
    text = 'Our shapes;;;\nValidator;PT_VERSION;2.9;\n;;;\n"GEMMTUNABLEOP_HALF_TN";"TN_64_16_32";Default;0,01\n# end'
    assert is_tunableop(text)
    assert list(tunableop_rows(text)) == [(4, ("matmul", SIZES | {"layout": "nt", "dtype": "float16"}))]


def test_each_kernel_gets_a_job_and_the_other_rows_are_reported(remote, tmp_path):
    (tmp_path / "untuned.csv").write_text(UNTUNED)
    report = remote.json("tune", "--problems", "untuned.csv", "--trials", 1)
    assert [(job["kernel"], job["state"]) for job in report["jobs"]] == [
        ("matmul", "succeeded"),
        ("scaled_matmul", "succeeded"),
    ]
    assert report["skipped"] == [{"line": line, "reason": "matmul takes no double"} for line in (2, 4)]

    listed = remote("tune", "matmul", "m=1,2", "--problems", "untuned.csv", "--dry-run")
    assert "skipping 2 rows (lines 2, 4): matmul takes no double" in listed.stderr
    assert "skipping 1 row (line 3): the kernel is scaled_matmul, not matmul" in listed.stderr
    assert listed.stdout.count("n=64 k=32 layout=nt dtype=float16") == 2
