"""PyTorch's TunableOp files as problems."""

import pytest

from warptune.cli._problems.tunableop import is_tunableop, tunableop_rows

FP8 = "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn"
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


@pytest.mark.parametrize(
    ("row", "reason"),
    [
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
