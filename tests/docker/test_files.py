"""The files in docker/, read by the tools that need no Docker engine."""

import json
import os
import re
import subprocess
import sys

import kubernetes_validate
from sqlalchemy import make_url
from support.cases.manual import DOCS
from support.services.containers import (
    BIN,
    DOCKER,
    HEAD,
    VARIABLES,
    compose_container,
    compose_services,
    instruction,
    kubernetes_container,
    manifests,
)
from support.services.ray_cluster import ray_environment

# Ray's own parser. It starts nothing.
PARSE_RAY_START = """
import json, sys
from ray.scripts.scripts import start
print(json.dumps([start.make_context("start", words).params for words in json.loads(sys.argv[1])], default=str))
"""


def output_of(*command, env=None):
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def ray_groups():
    (cluster,) = (each["spec"] for each in manifests() if each["kind"] == "RayCluster")
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def test_the_dockerfile_passes_hadolint():
    output_of(BIN / "hadolint", "--failure-threshold=style", DOCKER / "Dockerfile")


def test_the_image_names_its_user_by_number():
    # Kubernetes' `runAsNonRoot` refuses a name.
    assert int(instruction("USER")) > 0


def test_the_compose_files_fit_their_schema_and_the_manual_names_their_variables():
    files = sorted(DOCKER.glob("compose*.yaml"))
    output_of(BIN / "check-jsonschema", "--builtin-schema=vendor.compose-spec", *files)
    variables = {name for file in files for name in re.findall(r"\$\{(\w+)", file.read_text())}
    assert variables == set(re.findall(r"^\| `([A-Z_]+)`", (DOCS / "containers.md").read_text(), re.M))


def test_the_fleets_services_find_their_database():
    postgres = compose_services("compose.fleet.yaml")["postgres"]
    user = postgres["environment"]["POSTGRES_USER"]
    for name, place in (("api", "postgres:5432"), ("scheduler", postgres["ports"][0].removesuffix(":5432"))):
        env = compose_container("compose.fleet.yaml", name).env
        url = make_url(env["WARPTUNE_DB"])
        assert (url.username, url.database, f"{url.host}:{url.port or 5432}") == (user, user, place)
        assert env["PGPASSWORD"] == postgres["environment"]["POSTGRES_PASSWORD"] == VARIABLES["POSTGRES_PASSWORD"]


def test_the_kubernetes_objects_and_rays_pods_fit_their_schemas():
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **each["template"]} for each in ray_groups()
    ]
    for each in [*pods, *(each for each in manifests() if each["kind"] != "RayCluster")]:
        kubernetes_validate.validate(each, "1.33", strict=True)


def test_ray_takes_each_start_command_and_the_addresses_agree(tmp_path):
    (start_head, serve), (start_node,), (join, serve_in_pod) = (
        compose_container("compose.fleet.yaml", "scheduler").steps(),
        compose_container("compose.node.yaml", "node").steps(),
        kubernetes_container("scheduler").steps(),
    )
    assert start_head[:2] == start_node[:2] == join[:2] == ["ray", "start"]
    from_kuberay = [[f"--{name}={value}" for name, value in each["rayStartParams"].items()] for each in ray_groups()]
    commands = json.dumps([start_head[2:], start_node[2:], join[2:], *from_kuberay])
    parsed = output_of(sys.executable, "-c", PARSE_RAY_START, commands, env=ray_environment(tmp_path))
    head, node, pod, *_ = json.loads(parsed)
    assert node["address"] == f"{head['node_ip_address']}:{head['port']}" == f"{HEAD}:6379"
    assert f"--ray={node['address']}" in serve
    assert f"--ray={pod['address']}" in serve_in_pod
    assert [each["block"] for each in (head, node, pod)] == [False, True, False]
