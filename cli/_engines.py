"""The inference engines of `tune --engine` and `export --format`. They import torch, so each is loaded on demand."""

import pkgutil
from typing import TYPE_CHECKING

from warptune.cli._output import tell
from warptune.errors import InvalidInput, unknown_name

if TYPE_CHECKING:
    from warptune.kernels.engines.engine import Engine

ENGINES = {"vllm": "warptune.kernels.engines.vllm.engine:Vllm"}


def load_engine(name: str) -> "Engine":
    from warptune.tuner.process.platform import require_triton

    if name not in ENGINES:
        raise InvalidInput(unknown_name("engine", name, ENGINES), "engine")
    require_triton()
    engine: Engine = pkgutil.resolve_name(ENGINES[name])()
    return engine


def require_engine(name: str, only_tell: bool) -> None:
    """A plan can be listed without the engine."""
    engine = load_engine(name)
    try:
        engine.check_installed()
    except InvalidInput as error:
        if not only_tell:
            raise
        tell(str(error))
