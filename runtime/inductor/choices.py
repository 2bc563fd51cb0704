"""The routing of one graph and Inductor's caches: a key that covers it, and its choices for the next snapshot."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import fx
from torch._inductor.runtime.cache_dir_utils import cache_dir
from triton import knobs

from warptune.kernels.core.launching import gpu_device
from warptune.records import INTERPRETER, Device, Problem
from warptune.runtime.inductor.ops import Call
from warptune.runtime.lookup.resolver import configs, registry
from warptune.runtime.lookup.snapshot_file import Setting
from warptune.runtime.lookup.sources import replace_file
from warptune.runtime.routing.route import Route, listeners
from warptune.runtime.routing.rule import choose, mode

_KERNELS = "matmul", "grouped_matmul", "attention", "attention_backward"
_QUESTION = TypeAdapter(tuple[str, Problem, Device, Setting])  # The arguments of `choose`.


class Choices:
    """No pass runs for a cached graph. So what the passes ask of the rule is saved beside it, and asked again."""

    def __init__(self, module: fx.GraphModule, *settings: object) -> None:
        inputs = [str(node.meta.get("example_value")) for node in module.graph.find_nodes(op="placeholder")]
        self.key = hashlib.sha256("\n".join([module.code, *inputs, str(settings), *_routing()]).encode()).hexdigest()
        self._file, self._asked = Path(cache_dir(), "warptune", self.key), set[bytes]()
        with suppress(FileNotFoundError):
            self._asked.update(self._file.read_bytes().splitlines())
        for question in self._asked:
            choose(*_QUESTION.validate_json(question))

    def is_ours(self, route: Route, call: Call, device: Device) -> bool:
        """For a route that waits, and `meta` tensors."""
        if listeners:
            return False
        bucket = route.bucket_of(*call, device)
        if bucket.fields and (device.name != INTERPRETER or knobs.runtime.interpret):
            self._asked.add(_QUESTION.dump_json((call[0].name, bucket.fields, device, route.setting)))
        return bucket.config is not None

    def save(self) -> None:
        if self._asked:
            replace_file(self._file, b"\n".join(sorted(self._asked)))


def _routing() -> list[str]:
    """All that the rule's choices depend on."""
    known = configs()
    parts = [_source_key(), mode(), str((bool(listeners), knobs.runtime.interpret))]
    parts += sorted(choice.model_dump_json() for choice in known.pinned_choices.values())
    parts += sorted(answer.model_dump_json() for answer in known.snapshot or ())
    for name, device in sorted({each.name: each for each in _gpus()}.items()):
        kernels = map(registry().get, _KERNELS)
        found = [each for kernel in kernels for each in known.records(kernel, kernel.suites()["selftest"][0], device)]
        parts += name, *sorted(record.model_dump_json() for record in found)
    return parts


def _gpus() -> list[Device]:
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
    return [gpu_device(index) for index in range(count)]


@cache
def _source_key() -> str:
    """The rule looks at default configs, so the kernels' code counts too."""
    from warptune import kernels, runtime

    packages: Any = kernels, runtime
    files = (file for package in packages for file in sorted(Path(package.__path__[0]).rglob("*.py")))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
