"""One plain `@triton.autotune` program, through every step of docs/recording.md."""

import json
import sys

import pytest
from support.services.command import Command, without
from support.services.server import SUPPORT, Server
from support.services.team import CODE

PROGRAM = (SUPPORT / "cases/recorded_program.py").read_text()
RUN = "--", sys.executable, "program.py", 96
KERNEL = "triton:program.gather"


@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_record_tune_look_up_export_edit_and_race(tmp_path, where):
    (tmp_path / "program.py").write_text(PROGRAM)
    with Server(tmp_path, kernels=(), code_token=CODE) as server:
        env = {"WARPTUNE_SERVER": server.url}
        assert "Recorded 1 call" in Command(tmp_path, env=env)("record", "--out=before", *RUN).stdout
        warptune = Command(tmp_path, env=env | {"TRITON_INTERPRET": str(int(where == "interpreter"))})
        light = Command(tmp_path, program=without("torch", "triton", "numpy", "sqlalchemy"), env=env)

        assert "Set WARPTUNE_CODE_TOKEN" in light("tune", "--recording=before", status=1).stderr
        light.env = env | {"WARPTUNE_CODE_TOKEN": CODE}
        [job] = light.json("tune", "--recording=before")["jobs"]
        statuses = sorted((trial.config["FAULT"], trial.status) for trial in server.client.trials(job["id"]))
        assert statuses == [("", "ok"), ("", "ok"), ("crash", "crashed"), ("wrong", "wrong")]
        assert server.http.get(f"/jobs/{job['id']}").status_code == 200
        winner = light.json("best", KERNEL, "width=96")["config"]
        tuned = {"launches": 1, "config": {"BLOCK": winner["BLOCK"], "FAULT": ""}}
        assert json.loads(warptune("run", *RUN).stdout) == tuned

        warptune("export", "--format=python", "--dir=.")
        shipped = PROGRAM.replace("@triton.autotune", "@__import__('tuned_configs').autotune")
        (tmp_path / "program.py").write_text(shipped)
        alone = Command(tmp_path, program=(sys.executable, "program.py"), env=warptune.env)
        assert json.loads(alone(96).stdout) == tuned

        rounds = 100 if where == "interpreter" else 100_000
        slower = f"for _ in range({rounds}):\n        values = tl.where(values > 99, values * 3, values)"
        (tmp_path / "program.py").write_text(shipped.replace("return values", f"{slower}\n    return values"))
        warptune("record", "--out=after", *RUN)
        [race] = warptune.json("bench", "--recording=after", "--against=before", status=1)["items"]
        assert (race["verdict"], race["old"]["match"], race["new"]["match"]) == ("slower", "exact", "stale")
        assert race["new"]["config"] == winner
    assert "Traceback" not in server.log, server.log
