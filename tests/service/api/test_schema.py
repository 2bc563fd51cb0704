"""Schemathesis against a real service. For a longer hunt, set FUZZ_SEED and FUZZ_EXAMPLES."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support.cases.finished_jobs import run_job
from support.services.scripted_pool import TINY
from support.services.server import SUPPORT, Server
from support.services.team import CODE

from warptune.db.core.database import Database

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]


def test_no_request_gets_a_server_error_or_a_reply_outside_the_schema(postgres, tmp_path):
    # PostgreSQL refuses text and numbers that SQLite takes.
    database = Database(url := postgres.new_database())
    run_job(database, 8, 10)
    database.close()
    with Server(tmp_path, db=url, kernels=TINY, workers=False, code_token=CODE) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        options = [f"--checks={','.join(CHECKS)}", "--suppress-health-check=all", "--request-timeout=120"]
        options += [f"--header=Warptune-Code-Token: {CODE}"]
        effort = [f"--seed={os.environ.get('FUZZ_SEED', 1)}", f"--max-examples={os.environ.get('FUZZ_EXAMPLES', 10)}"]
        hooks = {"SCHEMATHESIS_HOOKS": "support.services.schemathesis_hooks", "PYTHONPATH": str(SUPPORT.parent)}
        ended = subprocess.run(
            [*command, *options, *effort], cwd=tmp_path, env=os.environ | hooks, capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr

        paths = server.http.get("/openapi.json").json()["paths"]
        served = re.findall(r'_total\{method="(\w+)",route="(.*?)",status="2', server.http.get("/metrics").text)
        assert {(method.upper(), path) for path in paths for method in paths[path]} - set(served) == set()
    assert "ERROR" not in server.log, server.log
