"""`warptune kernels`"""

from typing import Annotated, Any

from typer import Argument

from warptune._format import MISSING, count, format_value
from warptune.cli import _options as options
from warptune.cli._backend import connect
from warptune.cli._output import Output, plain
from warptune.records import KernelInfo


def kernels(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Show this kernel's fields and spaces.")] = None,
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """List the kernels, or show one with its fields and spaces."""
    out = Output(as_json)
    with connect(server, db, kernels) as backend:
        if name is not None:
            _show_kernel(out, backend.kernel(name))
            return
        listed = backend.kernels()
    out.document({"items": listed})
    rows = [[k.name, " ".join(k.problem_schema.get("required", [])), " ".join(k.suites), k.summary] for k in listed]
    out.table(["kernel", "needs", "suites", "summary"], rows)


def _show_kernel(out: Output, kernel: KernelInfo) -> None:
    out.document(kernel)
    out.line(plain(kernel.name, "bold"), f": {kernel.summary}" if kernel.summary else "")
    out.line()
    definitions = kernel.problem_schema.get("$defs", {})
    required = kernel.problem_schema.get("required", [])
    rows = [
        [
            name,
            _values(field, definitions),
            # A default that follows other fields is not in the schema.
            "required" if name in required else format_value(field.get("default", MISSING)),
            field.get("description", ""),
        ]
        for name, field in kernel.problem_schema.get("properties", {}).items()
    ]
    out.table(["field", "values", "default", ""], rows)
    if kernel.suites:
        out.line()
        out.line("Suites: ", ", ".join(f"{n} ({count(len(suite), 'problem')})" for n, suite in kernel.suites.items()))

    # Targets with the same space are shown together.
    targets: dict[tuple[str, bool | None, tuple[tuple[str, str], ...]], list[str]] = {}
    for each in kernel.spaces:
        space = tuple((name, ", ".join(map(format_value, values))) for name, values in each.space.items())
        targets.setdefault((each.name, each.run_on_hardware, space), []).append(each.target)
    for (implementation, run_on_hardware, space), names in targets.items():
        out.line()
        caveat = " (compiled, not run on hardware)" if run_on_hardware is False else ""
        out.line(plain(f"{implementation} on {', '.join(names)}", "bold"), caveat)
        out.facts({f"  {name}": values for name, values in space})


def _values(field: dict[str, Any], definitions: dict[str, Any]) -> str:
    field = definitions.get(field.get("$ref", "").rpartition("/")[2], field)
    if "anyOf" in field:
        return " or ".join(_values(option, definitions) for option in field["anyOf"])
    return ", ".join(map(format_value, field.get("enum", []))) or str(field.get("type", ""))
