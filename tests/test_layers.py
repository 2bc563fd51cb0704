"""Which folder may import what."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A folder imports only from those after it.
LAYERS = ["cli", "service", "web", "runtime", "tuner", "db", "kernels", "client"]
# The tuner knows neither HTTP nor SQL.
ALSO_FORBIDDEN = {"tuner": ["warptune.db", "sqlalchemy", "fastapi", "httpx"]}
# On a GPU the public `warptune.kernels.quantise` is the tuned op, which it imports when it is called.
ALLOWED = [(ROOT / "kernels/scaled/quantising.py", "warptune.runtime.quantise")]


def imported_names(path):
    package = ".".join(["warptune", *path.relative_to(ROOT).parent.parts]).replace("warptune.client", "warptune")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", [folder for folder in LAYERS if (ROOT / folder).is_dir()])
def test_a_folder_imports_only_from_the_layers_below_it(folder):
    above = [f"warptune.{layer}" for layer in LAYERS[: LAYERS.index(folder)]]
    forbidden = tuple(f"{name}." for name in above + ALSO_FORBIDDEN.get(folder, []))
    imports = [(path, name) for path in (ROOT / folder).rglob("*.py") for name in imported_names(path)]
    assert imports
    assert [each for each in imports if f"{each[1]}.".startswith(forbidden) and each not in ALLOWED] == []


def test_every_folder_of_the_package_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} - {"tests", "benchmarks"} <= set(LAYERS)


HEAVY = {"torch", "triton", "fastapi", "sqlalchemy", "optuna", "numpy"}
UNWANTED = {"warptune": HEAVY, "warptune.cli.main": HEAVY, "warptune.runtime": {"torch._dynamo", "transformers"}}


@pytest.mark.parametrize("module", UNWANTED)
def test_an_entry_point_imports_nothing_slow_that_it_can_do_without(module, tmp_path):
    listing = [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]
    loaded = set(subprocess.check_output(listing, cwd=tmp_path, text=True).split())
    assert module in loaded
    assert not loaded & UNWANTED[module]
