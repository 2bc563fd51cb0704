"""The docs, for tests that hold them to their word."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[3] / "docs"


def section(page, heading):
    """The text from this heading to the next."""
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^##|\Z)", (DOCS / page).read_text(), re.M | re.S)[1]


def code_blocks(page, heading, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", section(page, heading), re.S)
