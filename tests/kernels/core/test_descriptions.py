"""What the kernels say of their fields and parameters."""

import runpy
import subprocess
import sys

import pytest
from support.cases.manual import DOCS

from warptune._fields import problem_fields
from warptune.kernels.core.describe import describe
from warptune.kernels.core.registry import Registry


@pytest.mark.parametrize(
    "name",
    [
        "matmul",
        "scaled_matmul",
        "grouped_matmul",
        "attention",
        "attention_backward",
        "rotary",
        "quantise",
        "rms_norm",
        "rms_norm_backward",
    ],
)
def test_every_field_and_parameter_is_described(name):
    info = describe(Registry(()).get(name), detail=True)
    assert [field.name for field in problem_fields(info.problem_schema) if not field.description] == []
    assert {(each.name, key) for each in info.spaces for key in each.space if not each.descriptions.get(key)} == set()
    assert info.spaces


def test_the_docs_have_the_kernels_own_words():
    """In a process of its own, where no other test has registered an epilogue."""
    checked = subprocess.run([sys.executable, DOCS / "tables.py", "--check"], capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")


def test_a_table_is_replaced_and_the_text_around_it_kept():
    rewrite = runpy.run_path(DOCS / "tables.py")["with_current_tables"]
    page = rewrite("Before\n<!-- parameters matmul gemv -->\n| old |\n\nAfter\n")
    assert page.startswith("Before\n<!-- parameters matmul gemv -->\n| Parameter | Values | Meaning |\n")
    assert page.endswith(" |\n\nAfter\n")
    assert "| `block_m` | 1, 2 | " in page
    assert "| old |" not in page
