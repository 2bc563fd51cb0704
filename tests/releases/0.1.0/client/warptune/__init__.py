"""warptune's client and records. Importing this needs neither torch nor Triton."""

from warptune._version import VERSION as __version__
from warptune.client import Client
from warptune.errors import InvalidInput, NotFound, QueueFull, Unauthorized, Unavailable, WarptuneError
from warptune.records import (
    Answer,
    Ceilings,
    Device,
    DeviceInfo,
    Finalist,
    Implementation,
    Job,
    KernelInfo,
    Node,
    Progress,
    Provenance,
    Published,
    Refused,
    Resources,
    Result,
    Trial,
)

__all__ = [
    "Answer",
    "Ceilings",
    "Client",
    "Device",
    "DeviceInfo",
    "Finalist",
    "Implementation",
    "InvalidInput",
    "Job",
    "KernelInfo",
    "Node",
    "NotFound",
    "Progress",
    "Provenance",
    "Published",
    "QueueFull",
    "Refused",
    "Resources",
    "Result",
    "Trial",
    "Unauthorized",
    "Unavailable",
    "WarptuneError",
    "__version__",
]
