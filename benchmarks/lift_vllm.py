"""Lifts what the adapters need out of an installed vLLM, for a machine that vLLM itself does not fit on.

python benchmarks/lift_vllm.py /path/to/site-packages vllm-lifted
PYTHONPATH=vllm-lifted python benchmarks/vllm_tuning.py

What it writes is vLLM's code, under vLLM's licence: keep it out of the repository.
"""

import argparse
import ast
import shutil
import sys
from pathlib import Path

from warptune.kernels.engines.vllm.dense import BlockFp8Matmul
from warptune.kernels.engines.vllm.installed import AMD_NAMES_FILE, definitions, package_folder
from warptune.kernels.engines.vllm.moe import DEFAULT_FUNCTION, FusedMoe

FUNCTIONS = {FusedMoe.file: [FusedMoe.function, DEFAULT_FUNCTION], BlockFp8Matmul.file: [BlockFp8Matmul.function]}
IMPORTS = "from typing import Any\n\nimport triton\nimport triton.language as tl\n"


def lifted(file: str, names: list[str]) -> str:
    lines = (package_folder() / file).read_text().splitlines(keepends=True)
    licence = "".join(line for line in lines if line.startswith("# SPDX"))
    spans = sorted({span_of(node) for name in names for node in definitions(file, name)})
    return "\n\n".join([licence + IMPORTS, *("".join(lines[first - 1 : last]) for first, last in spans)])


def span_of(function: ast.FunctionDef) -> tuple[int, int | None]:
    return min(node.lineno for node in (function, *function.decorator_list)), function.end_lineno


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("site_packages", type=Path, help="the folder that holds vllm/")
    parser.add_argument("destination", type=Path)
    parser.add_argument("--devices", nargs="+", default=["H100", "H200"], help="whose config files to copy")
    options = parser.parse_args()
    sys.path.insert(0, str(options.site_packages))

    package = options.destination / "vllm"
    for file, names in FUNCTIONS.items():
        (configs := (package / file).with_name("configs")).mkdir(parents=True, exist_ok=True)
        (package / file).write_text(lifted(file, names))
        for folder in Path(file).parents:
            (package / folder / "__init__.py").touch()
        for device in options.devices:
            for shipped in (package_folder() / file).with_name("configs").glob(f"*{device}*.json"):
                shutil.copy(shipped, configs)
    (package / AMD_NAMES_FILE).parent.mkdir(exist_ok=True)
    shutil.copy(package_folder() / AMD_NAMES_FILE, package / AMD_NAMES_FILE)
    for record in options.site_packages.glob("vllm-*.dist-info"):
        (options.destination / record.name).mkdir(exist_ok=True)
        shutil.copy(record / "METADATA", options.destination / record.name)
    print(f"Lifted {package_folder()} into {package}")


if __name__ == "__main__":
    main()
