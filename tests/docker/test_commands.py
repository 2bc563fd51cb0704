"""The `warptune serve` of each container, with its environment, run natively."""

import json
import re
import subprocess
from contextlib import ExitStack

from support.services.containers import (
    BIN,
    VARIABLES,
    NativeServer,
    compose_container,
    instruction,
    kubernetes_container,
)
from support.services.ray_cluster import Cluster
from support.services.server import wait_until

from warptune import Client

DATABASE_SETTINGS = ("WARPTUNE_DB", "PGPASSWORD")


def tunes_behind_its_token(server):
    assert server.http.get("/v1/jobs").status_code == 401
    with Client(server.url, token=VARIABLES["WARPTUNE_TOKEN"], timeout=120) as client:
        job = client.wait(client.tune("paced", [{"n": 64}], trials=1).id, timeout=200)
        assert job.state == "succeeded", job.error
        assert client.best("paced", {"n": 64}).match == "exact"
    assert '"message": "job queued"' in server.log
    return job.results[0]


def test_one_machine(tmp_path):
    program, option, check = json.loads(instruction("HEALTHCHECK").partition("CMD")[2])
    with NativeServer(compose_container("compose.yaml", "warptune"), tmp_path, db=None) as server:
        check = check.replace("http://127.0.0.1:8000", server.url)
        assert server.url in check
        assert subprocess.run([BIN / program, option, check]).returncode == 0
        tunes_behind_its_token(server)
        assert server.stop() == 0
    assert (tmp_path / "warptune.db").exists()


def test_a_fleet(postgres, tmp_path):
    """Compose and Kubernetes run the same two commands, so this runs one from each."""
    in_compose = {name: compose_container("compose.fleet.yaml", name) for name in ("scheduler", "api")}
    for name, container in in_compose.items():
        assert without_addresses(container) == without_addresses(kubernetes_container(name))
    db = postgres.new_database()
    with ExitStack() as stack:
        api = NativeServer(kubernetes_container("api"), tmp_path, db)
        stack.callback(api.process.kill)
        # In place of the containers' `ray start`, which cannot be kept to loopback.
        cluster = stack.enter_context(Cluster())
        cluster.add_node("with-gpu")
        with NativeServer(in_compose["scheduler"], tmp_path, db, cluster) as scheduler, api:
            with Client(api.url, token=VARIABLES["WARPTUNE_TOKEN"], timeout=120) as client:
                wait_until(client.devices, "the node's worker")
            assert tunes_behind_its_token(api).provenance.node == "with-gpu"
            assert scheduler.stop() == 0


def without_addresses(container):
    words = [re.sub("^--ray=.*", "--ray", word) for word in container.steps()[-1] if not word.startswith("--port=")]
    return words, {name: value for name, value in container.env.items() if value and name not in DATABASE_SETTINGS}
