"""`warptune devices`"""

from importlib.util import find_spec
from typing import Annotated

from pydantic import ValidationError
from typer import Argument, Option

from warptune._arguments import parse_assignments
from warptune._format import MISSING
from warptune.cli import _options as options
from warptune.cli._backend import connect
from warptune.cli._output import Output, device_label
from warptune.errors import InvalidInput, NotFound, unknown_name
from warptune.records import Device, DeviceInfo, Node, device_key


def devices(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Only this device.")] = None,
    changes: Annotated[
        list[str] | None,
        Option("--set", metavar="FIELD=VALUE", help="Correct its description, such as its target or memory_bytes."),
    ] = None,
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """List the devices that are attached, or that have results. Or correct one that an import described wrongly."""
    if changes and not name:
        raise InvalidInput("--set corrects one device, so give its name: warptune devices NAME --set FIELD=VALUE")
    out = Output(as_json)
    with connect(server, db, kernels, workers=not changes and find_spec("triton") is not None) as backend:
        if name and changes:
            backend.correct_device(_changed(_named(backend.devices(), name), changes))
        listed = [_named(backend.devices(), name)] if name else backend.devices()
    out.document({"items": listed})
    if listed:
        out.table(["device", "target", ">SMs", ">memory", ">workers", ">busy"], map(_row, listed))
    else:
        out.line("No device is attached, and none has results.")
    if nodes := [_node_row(device, node) for device in listed for node in device.nodes]:
        out.line("")
        out.table(["node", "device", ">workers", "Triton", "unlike the service"], nodes)


def _named(listed: list[DeviceInfo], name: str) -> DeviceInfo:
    for device in listed:
        if device_key(device.name) == device_key(name):
            return device
    raise NotFound(unknown_name("device", name, (device.name for device in listed)), "device")


def _changed(device: Device, changes: list[str]) -> Device:
    fields = device.model_dump(include=set(Device.model_fields) - {"name"})
    for field, values in parse_assignments(changes).items():
        if field not in fields:
            raise InvalidInput(unknown_name("field", field, fields), field)
        fields[field] = values if len(values) > 1 or isinstance(fields[field], list) else values[0]
    try:
        return Device(name=device.name, **fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InvalidInput(f"--set {fault['loc'][0]}: {fault['msg']}", str(fault["loc"][0])) from None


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
