"""The files of PyTorch's TunableOp, tuned or untuned, as our problems."""

import re
from collections.abc import Iterator

from warptune.records import Problem

_START = r"""^[\s"']*"""
_ROW = re.compile(_START + r"""(?:validator[\s"',;|]+[a-z]+_|[a-z]+tunableop_)""", re.IGNORECASE | re.MULTILINE)
_VALIDATOR = re.compile(_START + r"validator\b", re.IGNORECASE)
# BLAS is column-major, so PyTorch swaps the operands: B's letter, size and leading dimension come before A's.
_GEMM = re.compile(
    _START + r"""(?P<op>[a-z]+)tunableop_(?P<types>[\w:<>]+)_(?P<letters>[nt]{2})[\s"',;|]+"""
    r"(?P=letters)_(?P<n>\d{1,18})_(?P<m>\d{1,18})_(?P<k>\d{1,18})(?:_b_(?P<batch>\d{1,18}))?"
    r"(?:_ld_(?P<ldb>\d{1,18})_(?P<lda>\d{1,18})_(?P<ldc>\d{1,18}))?(?:_rw_[01]_bias_(?P<bias>\w+))?(?!\w)",
    re.IGNORECASE,
)
# Our name and the bytes of each type.
_DTYPES = {"half": ("float16", 2), "bfloat16": ("bfloat16", 2), "float": ("float32", 4), "tf32": ("tf32", 4)}
_FP8_OPERANDS = "float8_e4m3fn_float8_e4m3fn_"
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
    problem: Problem = {name: int(row[name]) for name in "mnk"}
    problem["layout"] = row["letters"][::-1]
    if 0 in problem.values():
        raise Untunable("the product is empty")
    if int(row["batch"] or 1) != 1:
        raise Untunable("no kernel takes a batched matmul")
    if row["op"] == "scaledgemm":
        return "scaled_matmul", problem | _scaled(row)
    if row["op"] not in ("gemm", "gemmandbias", "gemmstridedbatched"):
        raise Untunable(f"the operation {row['op']} is not known")
    if row["types"] not in _DTYPES:
        raise Untunable(f"matmul takes no {row['types']}")
    dtype, element_bytes = _DTYPES[row["types"]]
    problem["dtype"] = dtype
    if row["op"] == "gemmandbias":
        problem["bias"] = True
    if any(padding * element_bytes % _VECTOR_BYTES for padding in _paddings(row)):
        problem["aligned"] = False
    return "matmul", problem


def _scaled(row: re.Match[str]) -> Problem:
    """One scale for a tensor is the same scale for each row."""
    out_type = row["types"].removeprefix(_FP8_OPERANDS)
    if out_type == row["types"]:
        raise Untunable("scaled_matmul's FP8 operands are both float8_e4m3fn")
    if out_type not in _DTYPES:
        raise Untunable(f"scaled_matmul writes no {out_type}")
    if row["letters"][1] == "t":
        raise Untunable("scaled_matmul takes no transposed A")
    return {"format": "fp8_row", "out_dtype": _DTYPES[out_type][0], "bias": row["bias"] not in (None, "none")}


def _paddings(row: re.Match[str]) -> Iterator[int]:
    """The elements between the rows of each matrix. Older files do not tell, and a single row has none."""
    m, n, k = (int(row[name]) for name in "mnk")
    b_letter, a_letter = row["letters"][0], row["letters"][1]
    shapes = {"lda": (k, m) if a_letter == "t" else (m, k), "ldb": (n, k) if b_letter == "t" else (k, n), "ldc": (m, n)}
    for name, (rows, length) in shapes.items():
        if row[name] and rows > 1:
            yield int(row[name]) - length
