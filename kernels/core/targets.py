"""GPU architectures and their limits. Nothing here needs hardware."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from warptune.errors import InvalidInput, unknown_name
from warptune.records import INTERPRETER, Device

KIB = 1024


@dataclass(frozen=True)
class Target:
    """An architecture. `shared_bytes` is the most shared memory (LDS) that one program may use."""

    name: str
    shared_bytes: int
    features: frozenset[str] = frozenset()
    warp_size: int = 32

    @property
    def backend(self) -> str:
        """Triton's name for the back end, or `cpu` for the interpreter."""
        return "cuda" if self.name.startswith("sm_") else "hip" if self.name.startswith("gfx") else "cpu"


def _target(name: str, shared_kib: int, features: str, warp_size: int = 32) -> Target:
    return Target(name, shared_kib * KIB, frozenset(features.split()), warp_size)


# Each with the SM or CU count of a common card, for its nominal device. `fp8` means matrix units for
# float8_e4m3fn, which gfx942's type is not; `mx` and `nvfp4` mean that `tl.dot_scaled` has an instruction for them.
_KNOWN = [
    (_target("sm_80", 163, "tf32"), 108),
    (_target("sm_86", 99, "tf32"), 84),
    (_target("sm_89", 99, "tf32 fp8"), 142),
    (_target("sm_90", 227, "tf32 fp8 tma wgmma"), 132),
    (_target("sm_100", 227, "tf32 fp8 mx nvfp4 tma tcgen05"), 148),
    (_target("sm_103", 227, "tf32 fp8 mx nvfp4 tma tcgen05"), 148),
    (_target("sm_120", 99, "tf32 fp8 tma"), 170),
    (_target("gfx90a", 64, "mfma", warp_size=64), 104),
    (_target("gfx942", 64, "tf32 mfma", warp_size=64), 304),
    (_target("gfx950", 160, "fp8 mx mfma", warp_size=64), 256),
    (_target("gfx1100", 64, "wmma"), 96),
    (_target("gfx1201", 64, "fp8 wmma"), 64),
]
TARGETS = {target.name: target for target, _ in _KNOWN}
# The listed architecture whose features the others of a family have.
_FAMILIES = {
    r"sm_8[1-8]": "sm_86",
    r"sm_1[01]\d": "sm_100",
    r"sm_1[2-9]\d": "sm_120",
    r"gfx908": "gfx90a",
    r"gfx94.": "gfx942",
    r"gfx95.": "gfx950",
    r"gfx11..": "gfx1100",
    r"gfx12..": "gfx1201",
}
TENSOR_MEMORY_COLUMNS = 512

# The interpreter runs tensor descriptors. A few "SMs" make persistent programs loop on small problems.
_INTERPRETER_TARGET = _target("cpu", 227, "tf32 tma")
INTERPRETER_DEVICE = Device(name=INTERPRETER, target=_INTERPRETER_TARGET.name, sm_count=3)


def target_of(device: Device) -> Target:
    """The device's architecture. One that is not listed has its family's features, and the limit that it told."""
    return _named(device.target, device.shared_bytes)


@lru_cache(maxsize=64)
def _named(name: str, shared_bytes: int | None) -> Target:
    if name == _INTERPRETER_TARGET.name:
        return _INTERPRETER_TARGET
    if name in TARGETS:
        return TARGETS[name]
    like = _relative(name)
    return replace(like, name=name, shared_bytes=shared_bytes or like.shared_bytes)


def _relative(name: str) -> Target:
    """With no family, what every GPU of the maker has."""
    if not re.fullmatch(r"sm_\d{2,3}|gfx[0-9a-f]{3,4}", name):
        raise InvalidInput(unknown_name("target", name, TARGETS), "target")
    for family, listed in _FAMILIES.items():
        if re.fullmatch(family, name):
            return TARGETS[listed]
    if name.startswith("sm_"):
        return _target(name, 48, "")
    return _target(name, 64, "", warp_size=64 if name.startswith("gfx9") else 32)


def shared_memory_shortage(needed: int, device: Device) -> str | None:
    if needed > (limit := target_of(device).shared_bytes):
        return f"it needs {needed:,} bytes of shared memory, and {device.target} has {limit:,}"
    return None


def nominal_device(target: str) -> Device:
    """A stand-in for any card of this architecture."""
    for known, sm_count in _KNOWN:
        if known.name == target.lower():
            return Device(name=known.name, target=known.name, sm_count=sm_count)
    raise InvalidInput(unknown_name("target", target, TARGETS), "target")
