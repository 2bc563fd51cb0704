"""The names and JSON of vLLM's config files. Each maps batch sizes to the configs of one layer on one device."""

import json
import re
from pathlib import Path

from warptune.errors import InvalidInput
from warptune.kernels.engines.vllm.installed import amd_names
from warptune.records import Config, Device

# Those that vLLM's own scripts tune.
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
FOLDER_VARIABLE = "VLLM_TUNED_CONFIG_FOLDER"
_TILE = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")

Table = dict[int, Config]


def device_label(device: Device) -> str:
    """vLLM has names of its own for some AMD cards, by PCI ID. A virtual function gets that of its card."""
    name = device.name
    if device.target.startswith("gfx"):
        name = name.removesuffix(" VF") if device.pci_id is None else amd_names().get(device.pci_id, name)
    return re.sub(r"[\s/]+", "_", name)


def format_label(scale_block: int) -> str:
    return f",dtype=fp8_w8a8,block_shape=[{scale_block},{scale_block}]" if scale_block else ""


def read_table(path: Path) -> Table:
    """Empty if there is no such file."""
    try:
        entries = json.loads(path.read_bytes())
        return {int(size): _checked(config) for size, config in entries.items() if size != "triton_version"}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InvalidInput(f"{path} is no config file that vLLM could read: {error}") from None


def _checked(config: Config) -> Config:
    for name in _TILE:
        if type(size := config.get(name)) is not int or size < 1:
            raise ValueError(f"each config needs a whole number above 0 for {name}, and one has {json.dumps(size)}")
    return config


def table_text(table: Table) -> str:
    return json.dumps(dict(sorted(table.items())), indent=4) + "\n"


def nearest_entry(table: Table, batch_size: int) -> Config:
    """A tie goes to the first in the file."""
    return table[min(table, key=lambda size: abs(size - batch_size))]
