"""Joins a Ray cluster that the operator has started. Given half a chance, Ray would start one of its own."""

import logging
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from warptune.errors import InvalidInput, Unavailable

_CONNECT_S = 5
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]+)):(?P<port>\d{1,5})", re.ASCII)
# Ray's own patience with a wrong port, or on a machine that is no node, lasts for minutes.
_PATIENCE = {
    "RAY_NUM_REDIS_GET_RETRIES": "2",
    "RAY_py_gcs_connect_timeout_s": "5",
    "RAY_gcs_server_request_timeout_seconds": "15",
}


@contextmanager
def joined(address: str) -> Iterator[None]:
    """Makes this process a Ray driver. Its actors end with it, however it ends."""
    address = _checked(address)
    # Or any call to Ray after a failed or closed connection would start a cluster.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    for name, value in _PATIENCE.items():
        os.environ.setdefault(name, value)
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        ray.shutdown()
        raise Unavailable(f"the Ray cluster at {address} cannot be joined: {_explained(error, address)}") from error
    finally:
        # Ray puts a handler of its own in place of the service's graceful stop.
        signal.signal(signal.SIGTERM, on_terminate)
    try:
        yield
    finally:
        ray.shutdown()


def _checked(address: str) -> str:
    """`auto`, or a head's address that answers. Ray takes some other texts, such as `local`, for an order to start."""
    name, address = "--ray", address.strip()
    if address == "auto" and os.environ.get("RAY_ADDRESS"):
        name, address = "RAY_ADDRESS", os.environ["RAY_ADDRESS"]
    parts = _HOST_AND_PORT.fullmatch(address)
    if address != "auto" and not (parts and 0 < int(parts["port"]) < 2**16):
        client = " Ray Client and the Jobs API will not do." if "://" in address else ""
        raise InvalidInput(
            f"{name} takes `auto`, or the HOST:PORT of a running Ray head (its port is usually 6379), "
            f"not {address!r}.{client}",
            "ray",
        )
    if find_spec("ray") is None:
        raise InvalidInput("--ray needs Ray, which is not installed: pip install 'warptune[ray]'", "ray")
    if parts:
        try:
            socket.create_connection((parts["ipv6"] or parts["host"], int(parts["port"])), _CONNECT_S).close()
        except (OSError, UnicodeError) as error:
            raise Unavailable(
                f"no Ray cluster answers at {address}: {getattr(error, 'strerror', None) or error}. "
                "warptune starts none: run `ray start --head` there first."
            ) from None
    return address


def _explained(error: Exception, address: str) -> str:
    reason = " ".join(str(error.__cause__ or error).split())
    if "No node info found" in reason:
        return (
            f"this machine is not one of its nodes. Run `ray start --address={address} --num-gpus=0` here first, "
            "or serve on the head."
        )
    if "Could not find any running Ray instance" in reason:
        return "none runs on this machine. Run `ray start` first."
    if "Failed to connect to GCS" in reason:
        return "no Ray head answers there. Give the --port of `ray start --head`, not its dashboard's."
    return reason
