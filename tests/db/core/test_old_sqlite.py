"""RHEL 9 has SQLite 3.34. CI also runs the tests of storage on that version, through `support/on_old_sqlite`."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
NEWER_SQL = re.compile(
    r"\.returning\(|\.return_defaults\(|\bRETURNING\b|\bMATERIALIZED\b|\bDROP COLUMN\b|\bop\.drop_column\(|"
    r"\b(RIGHT|FULL)( OUTER)? JOIN\b|\bfull=True|->>|\bfunc\.(ln|log|log2|log10|exp|pow|power|sqrt|floor|ceil|concat)\("
)


def test_no_query_needs_a_newer_sqlite():
    files = [file for folder in ("cli", "db", "runtime", "service", "web") for file in (ROOT / folder).rglob("*.py")]
    assert ROOT / "db/results.py" in files
    found = [(str(file), match[0]) for file in files for match in NEWER_SQL.finditer(file.read_text())]
    assert found == [], "SQLite 3.34 lacks these. For a new row's id, use `insert_row`"
