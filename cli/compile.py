"""`warptune compile`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from warptune._arguments import parse_config, parse_one_problem
from warptune._format import MISSING, format_fields, format_number
from warptune.cli import _options as options
from warptune.cli._output import Output, write_file


def compile_kernel(
    kernel: options.KernelName,
    target: Annotated[str, Option("--target", metavar="TARGET", help="An architecture, such as sm_90 or gfx942.")],
    fields: options.Fields = None,
    config: options.OneConfig = None,
    asm: Annotated[Path | None, Option(metavar="FILE", help="Write the PTX or AMDGCN here.")] = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """Build one config for any target, with no GPU."""
    from warptune.tuner.process.platform import require_triton

    out, problem, given = Output(as_json), parse_one_problem(fields), None if config is None else parse_config(config)
    require_triton()
    from warptune.tuner.debug import compile_once

    built = compile_once(kernels or [], kernel, problem, target, given)
    if asm:
        write_file(asm, built.assembly.encode())
    used = built.resources
    out.document(
        {"kernel": kernel, "target": built.target, "config": built.config, **dict(used), "compile_s": built.compile_s}
    )
    out.facts(
        {
            "target": f"{built.target} (compiled in {format_number(built.compile_s)} s, not run)",
            "config": format_fields(built.config),
            "shared memory": f"{used.shared_bytes:,} bytes",
            "registers": MISSING if used.registers is None else str(used.registers),
            "spills": MISSING if used.spills is None else f"{used.spills:,} bytes for each thread",
        }
    )
