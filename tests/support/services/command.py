"""The `warptune` command as a real process."""

import json
import os
import subprocess
import sys
from pathlib import Path

NOISY_KERNEL = Path(__file__).parents[1] / "kernels/noisy.py"
WARPTUNE = (sys.executable, "-m", "warptune.cli")


def without(*packages):
    """The command, on a machine where these packages are not installed."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))"
    return (sys.executable, "-c", f"{hide}; from warptune.cli.main import main; main()")


class Command:
    """Calling it runs a verb, and checks its exit status and that it printed no traceback."""

    def __init__(self, folder, *options, program=WARPTUNE, env=None):
        self.folder, self.options, self.program, self.env = folder, options, program, env or {}

    def start(self, *words, **streams):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        arguments = [str(word) for word in (*self.program, *words, *self.options)]
        return subprocess.Popen(
            arguments, cwd=self.folder, env=os.environ | self.env, encoding="utf-8", start_new_session=True, **streams
        )

    def __call__(self, *words, status=0, input=None):
        return finish(self.start(*words), status, input)

    def json(self, *words, **expected):
        return json.loads(self(*words, "--json", **expected).stdout)


def finish(process, status=0, input=None):
    with process:
        try:
            stdout, stderr = process.communicate(input, timeout=240)
        finally:
            process.kill()
    assert process.returncode == status, f"{stdout}\n{stderr}"
    assert "Traceback" not in (stderr or ""), stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)
