"""Checks that vLLM's own loaders find each exported file, and return its config for each batch size.

/path/to/vllm/bin/python benchmarks/check_vllm_export.py FOLDER

It needs vLLM whole, but neither warptune nor a GPU: vLLM is told the device that each file is named for.
"""

import argparse
import importlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import vllm
from vllm.platforms import current_platform
from vllm.utils.platform_utils import get_device_name_as_file_name

moe = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
dense = importlib.import_module("vllm.model_executor.layers.quantization.utils.fp8_utils")

NAME = re.compile(
    r"(?P<kind>[EN])=(?P<first>\d+),[NK]=(?P<second>\d+),device_name=(?P<device>[^,]+)"
    r"(,dtype=fp8_w8a8,block_shape=(?P<block>\[\d+,\d+\]))?\.json"
)
# A file's name does not tell these, and the loader needs them only where it finds no file.
HIDDEN, TOP_K = 4096, 1


def loaded_for_moe(experts: int, n: int, block: list[int] | None, sizes: list[int]) -> list[dict]:
    moe.get_moe_configs.cache_clear()
    shapes = (experts, 2 * n, HIDDEN), (experts, HIDDEN, n)
    dtype = "fp8_w8a8" if block else None
    return [moe.try_get_optimal_moe_config(*shapes, TOP_K, dtype, size, block) for size in sizes]


def loaded_for_dense(n: int, k: int, block: list[int], folder: Path, sizes: list[int]) -> list[dict | None]:
    """It reads only `configs` beside its own file, so it is told that this file lies elsewhere."""
    dense.get_w8a8_block_fp8_configs.cache_clear()
    with tempfile.TemporaryDirectory() as home, mock.patch.object(dense, "__file__", f"{home}/fp8_utils.py"):
        Path(home, "configs").symlink_to(folder)
        table = dense.get_w8a8_block_fp8_configs(n, k, *block) or {}
    return [table.get(size) for size in sizes]


def is_read(path: Path) -> bool:
    if (named := NAME.fullmatch(path.name)) is None:
        print(f"FAILED {path.name}: this is no name of vLLM's")
        return False
    ours = {int(size): config for size, config in json.loads(path.read_text()).items()}
    first, second, block = int(named["first"]), int(named["second"]), json.loads(named["block"] or "[]")
    get_device_name_as_file_name.cache_clear()
    with mock.patch.object(current_platform, "get_device_name", return_value=named["device"].replace("_", " ")):
        if named["kind"] == "E":
            loaded = loaded_for_moe(first, second, block or None, list(ours))
        else:
            loaded = loaded_for_dense(first, second, block, path.parent, list(ours))
    same = sum(theirs == config for theirs, config in zip(loaded, ours.values(), strict=True))
    print(f"{'ok' if same == len(ours) else 'FAILED'} {path.name}: {same} of {len(ours)} batch sizes")
    return same == len(ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)
    if not (files := sorted(folder.glob("*.json"))):
        sys.exit(f"{folder} has no config files")
    print(f"vLLM {vllm.__version__}")
    passed = [is_read(path) for path in files]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
