"""`warptune selftest`"""

from warptune._format import count, format_fields
from warptune.cli import _options as options
from warptune.cli._jobs.report import show_failures
from warptune.cli._output import Output, device_label, plain, state_text
from warptune.errors import WarptuneError


def selftest(kernels: options.KernelSources = None, as_json: options.AsJson = False) -> None:
    """Verify every implementation that this card can run."""
    from warptune.tuner.process.platform import require_triton

    out = Output(as_json)
    require_triton()
    from warptune.tuner.selftest import selftest as run_checks

    checks, failures = [], []
    for check in run_checks(kernels or []):
        trial, config = check.trial, plain(format_fields(check.trial.config), "dim")
        out.line(state_text(trial.status), f"  {check.kernel} {format_fields(trial.problem)}  ", config)
        checks.append({"device": check.device, "kernel": check.kernel, "implementation": check.implementation})
        checks[-1] |= dict(trial)
        if trial.status != "ok":
            failures.append(trial)
    out.document({"passed": bool(checks) and not failures, "items": checks})
    show_failures(out, failures)
    if not checks:
        raise WarptuneError("no implementation can run on this device")
    if failures:
        raise WarptuneError(f"{len(failures)} of {count(len(checks), 'check')} failed")
    out.line()
    out.line(f"{count(len(checks), 'check')} passed on {device_label(check.device)}.")
