"""vLLM's config files. Each maps batch sizes to the configs of one layer on one device."""

import json
import re
from pathlib import Path

from warptune.errors import InvalidInput
from warptune.records import Config

# Those that vLLM's own scripts tune.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
FOLDER_VARIABLE = "VLLM_TUNED_CONFIG_FOLDER"
FP8_SUFFIX = ",dtype=fp8_w8a8,block_shape=[128,128]"

Table = dict[int, Config]


def device_label(name: str) -> str:
    return re.sub(r"[\s/]+", "_", name)


def read_table(path: Path) -> Table:
    """Empty if there is no such file."""
    try:
        entries = json.loads(path.read_bytes())
        return {int(size): dict(config) for size, config in entries.items() if size != "triton_version"}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InvalidInput(f"{path} is no config file that vLLM could read: {error}") from None


def table_text(table: Table) -> str:
    return json.dumps(dict(sorted(table.items())), indent=4) + "\n"


def nearest_entry(table: Table, batch_size: int) -> Config:
    """A tie goes to the first in the file."""
    return table[min(table, key=lambda size: abs(size - batch_size))]
