"""`warptune kernels`"""

from contextlib import suppress
from typing import Annotated

from typer import Argument

from warptune._fields import problem_fields
from warptune._format import count, format_values
from warptune.cli import _options as options
from warptune.cli._backend import connect
from warptune.cli._output import Output, plain
from warptune.errors import InvalidInput
from warptune.records import Implementation, KernelInfo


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
        with suppress(InvalidInput):  # A service of release 0.1.0 cannot list these.
            listed = [*listed, *backend.kernels(autotuned=True)]
    out.document({"items": listed})
    rows = [[k.name, " ".join(k.problem_schema.get("required", [])), " ".join(k.suites), k.summary] for k in listed]
    out.table(["kernel", "needs", "suites", "summary"], rows)


def _show_kernel(out: Output, kernel: KernelInfo) -> None:
    out.document(kernel)
    out.line(plain(kernel.name, "bold"), f": {kernel.summary}" if kernel.summary else "")
    out.line()
    fields = problem_fields(kernel.problem_schema)
    rows = [[field.name, field.values_shown, field.default_shown, field.description] for field in fields]
    out.table(["field", "values", "default", "meaning"], rows)
    if kernel.suites:
        out.line()
        out.line("Suites: ", ", ".join(f"{n} ({count(len(suite), 'problem')})" for n, suite in kernel.suites.items()))

    # Targets with the same space are shown together.
    alike: dict[str, list[Implementation]] = {}
    for each in kernel.spaces:
        alike.setdefault(each.model_dump_json(exclude={"target"}), []).append(each)
    for group in alike.values():
        first = group[0]
        out.line()
        caveat = " (compiled, not run on hardware)" if first.run_on_hardware is False else ""
        out.line(plain(f"{first.name} on {', '.join(each.target for each in group)}", "bold"), caveat)
        rows = [
            [f"  {name}", format_values(values), first.descriptions.get(name, "")]
            for name, values in first.space.items()
        ]
        out.table(["  parameter", "values", "meaning"], rows)
