"""The checks of `warptune doctor`. None of them creates or migrates a database."""

import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import httpx
from packaging.requirements import Requirement
from packaging.version import Version

from warptune import Client, __version__
from warptune._format import count
from warptune.errors import Unavailable
from warptune.records import INTERPRETER
from warptune.tuner.process.platform import gpu_count, nvidia_driver

Finding = tuple[Literal["ok", "warning", "failed", "skipped"], str]

_NEWEST_TRIED_TRITON = (3, 9)
_SERVICE_TIMEOUT_S = 10
_NO_TRITON: Finding = "skipped", "this machine has no PyTorch or no Triton, so only the --server verbs work"


def versions() -> Finding:
    installed = {name: version for name in ("torch", "triton", "numpy") if (version := _version_of(name))}
    named = {"warptune": __version__, "Python": platform.python_version(), **installed}
    listed = ", ".join(f"{name} {version}" for name, version in named.items())
    if unmet := _unmet("warptune"):
        return "failed", f"{listed}. {'. '.join(unmet)}. Install warptune again, which mends these"
    if unmet := _unmet("torch", only="triton"):
        return "warning", f"{listed}. {unmet[0]}, so torch.compile may fail"
    if Version(installed.get("triton", "0")).release[:2] > _NEWEST_TRIED_TRITON:
        return "warning", f"{listed}. warptune has not been tried with this Triton: run `warptune selftest`"
    return "ok", listed


def _version_of(name: str) -> str | None:
    """ROCm's builds of torch bring Triton under names of their own."""
    for candidate in (name, f"{name}-rocm", f"pytorch-{name}-rocm", f"pytorch-{name}"):
        for found in metadata.distributions(name=candidate):
            return found.version
    return None


def _unmet(package: str, only: str | None = None) -> list[str]:
    texts = [text for found in metadata.distributions(name=package) for text in found.requires or ()]
    unmet = []
    for wanted in map(Requirement, dict.fromkeys(texts)):
        if only in (None, wanted.name) and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            version = _version_of(wanted.name)
            if version is None or not wanted.specifier.contains(version, prereleases=True):
                unmet.append(f"{package} wants {wanted.name}{wanted.specifier}, and finds {version or 'none'}")
    return unmet


def _has_triton() -> bool:
    return bool(find_spec("torch") and find_spec("triton"))


def driver() -> Finding:
    if not _has_triton():
        return _NO_TRITON
    import torch

    from warptune.kernels.core.launching import gpu_device
    from warptune.kernels.core.targets import TARGETS, target_of

    nvidia = nvidia_driver()
    build = f"ROCm {torch.version.hip}" if torch.version.hip else torch.version.cuda and f"CUDA {torch.version.cuda}"
    if devices := [gpu_device(index) for index in range(gpu_count())]:
        described = [
            f"{device.name} ({device.target}, {target_of(device).shared_bytes // 1024} KiB of shared memory)"
            + ", whose features are inferred from its family" * (device.target not in TARGETS)
            for device in devices
        ]
        cards = "; ".join(f"{described.count(card)} × {card}" for card in dict.fromkeys(described))
        torch.ones(1, device="cuda").sum().item()  # torch also finds a card for which it has no code
        return "ok", f"{cards}; torch is built for {build}" + (f"; driver {nvidia.version}" if nvidia else "")
    without = f"Jobs run on {INTERPRETER}, which proves correctness only"
    if nvidia and nvidia.gpus and torch.version.cuda:
        return "warning", f"CUDA_VISIBLE_DEVICES hides {count(nvidia.gpus, 'GPU')}. {without}"
    if nvidia and nvidia.gpus:
        return "warning", f"there is an NVIDIA GPU, but torch is not built for CUDA: install one that is. {without}"
    if Path("/dev/kfd").exists():
        cause = "ROCm finds none that it can use" if torch.version.hip else "torch is not built for ROCm (docs/amd.md)"
        return "warning", f"there is an AMD GPU's driver, but {cause}. {without}"
    return "warning", f"no GPU was found. {without}"


def compiler() -> Finding:
    """Triton builds a C extension for Python before its first launch on a GPU."""
    if not _has_triton():
        return _NO_TRITON
    program = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    # Debian's own scheme names a folder that holds no headers.
    headers = sysconfig.get_path("include", sysconfig.get_default_scheme().replace("posix_local", "posix_prefix"))
    if program is None or shutil.which(program) is None:
        fault = f"{f'CC names {program}, which is no program' if program else 'no C compiler was found'}: install gcc"
    elif not Path(headers, "Python.h").exists():
        fault = f"{headers} has no Python.h: install this Python's headers (python3-dev or python3-devel)"
    else:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "probe.c").write_text("#include <Python.h>\nint probe(void) { return Py_IsInitialized(); }\n")
            command = [program, "-shared", "-fPIC", f"-I{headers}", f"{folder}/probe.c", "-o", f"{folder}/probe.so"]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode == 0:
            return "ok", f"{program} builds Python extensions"
        fault = f"{program} cannot build a Python extension: {done.stderr.strip()[:500] or 'it gave no reason'}"
    import torch

    if torch.cuda.device_count():
        return "failed", fault
    return "warning", f"{fault}. Triton needs it on a GPU only"


def database(url: str | None, server: str | None) -> Finding:
    if server and not url:
        return "skipped", "the service has the database"
    import sqlite3

    from sqlalchemy import NullPool, create_engine, exc

    from warptune.db.core.schema import is_current
    from warptune.db.core.urls import resolve_url, shown

    resolved = resolve_url(url)
    name, is_sqlite = shown(resolved), resolved.drivername == "sqlite"
    if is_sqlite and not os.path.exists(name):
        return "ok", f"{name} will be created at its first use (SQLite {sqlite3.sqlite_version})"
    if is_sqlite and not os.access(name, os.R_OK | os.W_OK):
        return "failed", f"{name} cannot be read and written by this user"
    if not is_sqlite and not find_spec("psycopg"):
        return "failed", "PostgreSQL needs psycopg: install warptune with its extra `postgres`"
    try:
        with create_engine(resolved, poolclass=NullPool).connect() as connection:
            current, release = is_current(connection, name), connection.dialect.server_version_info or ()
    except exc.DBAPIError as error:
        return "failed", f"{name} cannot be used: {str(error.orig).strip()}"
    state = "is up to date" if current else "gets this version's tables at its first use"
    return "ok", f"{name} {state} ({'SQLite' if is_sqlite else 'PostgreSQL'} {'.'.join(map(str, release))})"


def service(url: str | None) -> Finding:
    if not url:
        return "skipped", "name one with --server or WARPTUNE_SERVER"
    with Client(url, timeout=_SERVICE_TIMEOUT_S, retry_seconds=0) as client:
        attached = [device for device in client.devices() if device.workers]
    health = httpx.get(f"{client.url}/healthz", timeout=_SERVICE_TIMEOUT_S)
    if not health.is_success:
        raise Unavailable(f"the service's /healthz answers {health.status_code}")
    title = f"warptune {health.json()['version']} answers"
    if not attached:
        return "warning", f"{title}, but has no worker, so its jobs wait. Its log says why"
    workers = ", ".join(f"{count(device.workers, 'worker')} for {device.name}" for device in attached)
    return "ok", f"{title}, with {workers}"
