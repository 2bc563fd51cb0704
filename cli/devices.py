"""`warptune devices`"""

from importlib.util import find_spec

from warptune._format import MISSING
from warptune.cli import _options as options
from warptune.cli._backend import connect
from warptune.cli._output import Output, device_label
from warptune.records import DeviceInfo, Node


def devices(
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """List the devices that are attached, or that have results."""
    out = Output(as_json)
    with connect(server, db, kernels, workers=find_spec("triton") is not None) as backend:
        listed = backend.devices()
    out.document({"items": listed})
    if listed:
        out.table(["device", "target", ">SMs", ">memory", ">workers", ">busy"], map(_row, listed))
    else:
        out.line("No device is attached, and none has results.")
    if nodes := [_node_row(device, node) for device in listed for node in device.nodes]:
        out.line("")
        out.table(["node", "device", ">workers", "Triton", "unlike the service"], nodes)


def _row(device: DeviceInfo) -> list[str]:
    memory = f"{device.memory_bytes / 2**30:.0f} GiB" if device.memory_bytes else MISSING
    return [
        device_label(device.name),
        device.target,
        str(device.sm_count),
        memory,
        str(device.workers),
        str(device.busy),
    ]


def _node_row(device: DeviceInfo, node: Node) -> list[str]:
    return [node.name, device_label(device.name), str(node.workers), node.triton, "; ".join(node.differences)]
