"""`warptune launch`"""

from warptune._arguments import parse_config, parse_one_problem
from warptune._format import format_fields
from warptune.cli import _options as options
from warptune.cli._output import Output, device_label, state_text
from warptune.errors import WarptuneError


def launch(
    kernel: options.KernelName,
    fields: options.Fields = None,
    config: options.OneConfig = None,
    seed: options.Seed = 0,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """Run one config once, verified, in this process. For a debugger or a profiler."""
    from warptune.tuner.process.platform import require_triton

    out, problem, given = Output(as_json), parse_one_problem(fields), None if config is None else parse_config(config)
    require_triton()
    from warptune.tuner.debug import launch_once

    device, trial = launch_once(kernels or [], kernel, problem, given, seed)
    out.document({"kernel": kernel, "device": device.name, **dict(trial)})
    out.facts(
        {
            "problem": f"{kernel} {format_fields(trial.problem)}",
            "device": device_label(device.name),
            "config": format_fields(trial.config),
            "status": state_text(trial.status) + (": matches the reference" if trial.status == "ok" else ""),
        }
    )
    if trial.status != "ok":
        raise WarptuneError(trial.detail or trial.status)
