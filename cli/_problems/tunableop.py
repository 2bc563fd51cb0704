"""The files of PyTorch's TunableOp, tuned or untuned, as our problems."""

import re
from collections.abc import Iterator

from warptune.records import Problem

_START = r"""^[\s"']*"""
_ROW = re.compile(_START + r"""(?:validator[\s"',;|]+[a-z]+_|[a-z]+tunableop_)""", re.IGNORECASE | re.MULTILINE)
_VALIDATOR = re.compile(_START + r"validator\b", re.IGNORECASE)
_SIZE = r"(?:\d{1,18}|\*)"
# BLAS is column-major, so PyTorch swaps the operands: B's letter, size, leading dimension and scales come before A's.
_GEMM = re.compile(
    _START + r"""(?P<op>[a-z]+)tunableop_(?P<types>[\w:<>]+)_(?P<letters>[nt]{2})[\s"',;|]+"""
    rf"(?P=letters)_(?P<n>{_SIZE})_(?P<m>{_SIZE})_(?P<k>{_SIZE})(?:_b_(?P<batch>{_SIZE}))?"
    rf"(?:_ld_(?P<ldb>{_SIZE})_(?P<lda>{_SIZE})_(?P<ldc>{_SIZE}))?(?P<options>_(?!ld_)[a-z][\w*]*)?(?![\w*])",
    re.IGNORECASE,
)
# What may follow the sizes. Scaled rows have `ast` and `bst` on CUDA from torch 2.15, and `rw` otherwise.
_OPTIONS = re.compile(
    r"(?:_compute_bf16x9_r)?(?:_act_(?P<activation>relu|gelu))?"
    r"(?:_rw_[01]|_a_\w+?_as_(?P<scale_type>\w+?)_bs_\w+?"
    r"_ast_(?P<b_scaling>\d)_bst_(?P<a_scaling>\d)_dscale_[01]_fast_[01])?"
    r"(?:_bias_(?P<bias>[a-z\d]+))?(?:_swz_(?P<swizzles>\w+))?"
)
_LONGEST_OPTIONS = 300
# Our name and the bytes of each type.
_DTYPES = {"half": ("float16", 2), "bfloat16": ("bfloat16", 2), "float": ("float32", 4), "tf32": ("tf32", 4)}
# The vendors' GELU is the approximation by tanh.
_EPILOGUES = {"relu": "relu", "gelu": "gelu_tanh"}
_FP8, _FP4 = "float8_e4m3fn", "float4_e2m1fn_x2"
# PyTorch's ScalingType, in its order.
_SCALINGS = dict(zip("012345", ("tensor", "row", "1×16", "1×32", "1×128", "128×128"), strict=True))
# By the operands' type, and what shares a scale in A and in B. One scale for a tensor is the same for each row.
_FORMATS = {
    **{(_FP8, a, b): "fp8_row" for a in ("tensor", "row") for b in ("tensor", "row")},
    (_FP8, "1×128", "128×128"): "fp8_block",
    (_FP8, "1×32", "1×32"): "mxfp8",
    (_FP4, "1×32", "1×32"): "mxfp4",
    (_FP4, "1×16", "1×16"): "nvfp4",
}
_VECTOR_BYTES = 16


class Untunable(Exception):
    """A sound row, for which we have no kernel."""


def is_tunableop(text: str) -> bool:
    return any(map(_ROW.match, text.split("\n", 100)[:100]))


def tunableop_rows(text: str) -> Iterator[tuple[int, tuple[str, Problem] | Untunable | ValueError]]:
    """Each operation's line, with its kernel and problem. Whatever stands above the first row is a title."""
    has_begun = False
    for number, line in enumerate(text.split("\n"), 1):
        has_begun = has_begun or bool(_ROW.match(line))
        if has_begun and re.search(r"\w", line) and not line.lstrip().startswith("#") and not _VALIDATOR.match(line):
            try:
                yield number, _operation(line)
            except (Untunable, ValueError) as error:
                yield number, error


def _operation(line: str) -> tuple[str, Problem]:
    if not (row := _GEMM.match(line.lower())):
        example = "GemmTunableOp_Half_TN,tn_4096_16_4096"
        raise ValueError(f"{line.strip()[:80]!r} is no TunableOp row, which starts like {example}")
    if "*" in row[0]:
        raise Untunable("a size of * stands for any; the rows with numbers are tuned")
    problem: Problem = {name: int(row[name]) for name in "mnk"}
    problem["layout"] = _layout(row)
    if 0 in problem.values():
        raise Untunable("the product is empty")
    if int(row["batch"] or 1) != 1:
        raise Untunable("no kernel takes a batched matmul")
    if row["op"] not in ("gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm"):
        raise Untunable(f"the operation {row['op']} is not known")
    text = row["options"] or ""
    if len(text) > _LONGEST_OPTIONS or not (options := _OPTIONS.fullmatch(text)):
        raise Untunable(f"the options {text[:80]} are not known")
    if row["op"] == "scaledgemm":
        if _layout(row)[0] == "t":
            raise Untunable("scaled_matmul takes no transposed A")
        return "scaled_matmul", problem | _scaled(row["types"], options)
    if row["types"] not in _DTYPES:
        raise Untunable(f"matmul takes no {row['types']}")
    dtype, element_bytes = _DTYPES[row["types"]]
    problem["dtype"] = dtype
    if row["op"] == "gemmandbias" and options["bias"] != "none":
        problem["bias"] = True
    if options["activation"]:
        problem["epilogue"] = _EPILOGUES[options["activation"]]
    if any(padding * element_bytes % _VECTOR_BYTES for padding in _paddings(row)):
        problem["aligned"] = False
    return "matmul", problem


def _layout(row: re.Match[str]) -> str:
    """A dense vector lies both ways, and the tuned ops then ask for F.linear's layout."""
    m, n, k, lda, ldb = (int(row[name] or 1) for name in ("m", "n", "k", "lda", "ldb"))
    b_letter, a_letter = row["letters"][0], row["letters"][1]
    return ("n" if k == 1 or m == lda == 1 else a_letter) + ("t" if k == 1 or n == ldb == 1 else b_letter)


def _scaled(types: str, options: re.Match[str]) -> Problem:
    operands = next((name for name in (_FP8, _FP4) if types.startswith(f"{name}_{name}_")), None)
    if operands is None:
        raise Untunable(f"scaled_matmul's operands are both {_FP8}, or both {_FP4}")
    if (out_type := types.removeprefix(f"{operands}_{operands}_")) not in _DTYPES:
        raise Untunable(f"scaled_matmul writes no {out_type}")
    if options["swizzles"] not in (None, "1_1"):
        raise Untunable(f"scaled_matmul takes no scales in the swizzle {options['swizzles']}")
    layout: Problem = {}
    if options["a_scaling"]:
        a, b = (_SCALINGS.get(options[name], f"type {options[name]}") for name in ("a_scaling", "b_scaling"))
    elif options["swizzles"] or operands == _FP4:  # ROCm names no scaling, and only MX has these
        a, b, layout = "1×32", "1×32", {"swizzled": bool(options["swizzles"])}
    else:
        a = b = "row"
    if (number_format := _FORMATS.get((operands, a, b))) is None:
        raise Untunable(f"scaled_matmul has no format with a scale for each {a} of A and each {b} of B")
    if number_format == "fp8_block" and options["scale_type"] != "float":
        raise Untunable("fp8_block's scales are float32")
    has_bias = options["bias"] not in (None, "none")
    return {"format": number_format, "out_dtype": _DTYPES[out_type][0], "bias": has_bias, **layout}


def _paddings(row: re.Match[str]) -> Iterator[int]:
    """The elements between the rows of each matrix. Older files do not tell, and a single row has none."""
    m, n, k = (int(row[name]) for name in "mnk")
    b_letter, a_letter = row["letters"][0], row["letters"][1]
    shapes = {"lda": (k, m) if a_letter == "t" else (m, k), "ldb": (n, k) if b_letter == "t" else (k, n), "ldc": (m, n)}
    for name, (rows, length) in shapes.items():
        if row[name] and rows > 1:
            yield int(row[name]) - length
