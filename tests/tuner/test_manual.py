"""The kernel in docs/kernels.md, through the command."""

import re
from pathlib import Path

from support.services.command import Command


def test_the_manuals_kernel_runs(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/kernels.md").read_text()
    (tmp_path / "double.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    words = re.search(r"^warptune (launch .*?) +#", manual, re.MULTILINE)[1].split()
    assert Command(tmp_path).json(*words)["status"] == "ok"
