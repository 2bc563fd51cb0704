"""What the files in docker/ would run, and a way to run it with no container."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import yaml
from support.services.server import SUPPORT, Server

DOCKER = Path(__file__).parents[3] / "docker"
BIN = Path(sys.executable).parent
HEAD = "head.test"
# As docker/.env and the Kubernetes secrets would give them.
VARIABLES = {"WARPTUNE_TOKEN": "secret", "POSTGRES_PASSWORD": "p@ss", "RAY_AUTH_TOKEN": "ray", "RAY_HEAD": HEAD}
SECRETS = {"warptune": {"WARPTUNE_TOKEN": "secret", "WARPTUNE_DB": ""}, "warptune-ray": {"RAY_AUTH_TOKEN": "ray"}}


class Container(NamedTuple):
    command: list[str]
    env: dict[str, str]

    def steps(self):
        """The commands that it runs, one after the other."""
        if self.command[:2] != ["sh", "-c"]:
            return [self.command]
        return [shlex.split(step.strip().removeprefix("exec ")) for step in self.command[2].split("&&")]


def instruction(name):
    """The rest of the Dockerfile's last line that starts so."""
    return re.findall(rf"^{name} (.*)", (DOCKER / "Dockerfile").read_text().replace("\\\n", " "), re.M)[-1]


def image():
    return Container(json.loads(instruction("CMD")), dict(pair.split("=", 1) for pair in instruction("ENV").split()))


def compose_services(file):
    def value(found):
        name, default = found.groups()
        return VARIABLES[name] if default is None else VARIABLES.get(name, default)

    return yaml.safe_load(re.sub(r"\$\{(\w+)(?::-(.*?)|:\?.*?)?\}", value, (DOCKER / file).read_text()))["services"]


def compose_container(file, name):
    service = compose_services(file)[name]
    env = {name: value or "" for name, value in service["environment"].items()}
    return Container(service.get("command", image().command), image().env | env)


def manifests():
    return list(yaml.safe_load_all((DOCKER / "kuberay.yaml").read_text()))


def kubernetes_container(name):
    (deployment,) = (each for each in manifests() if each["metadata"]["name"] == f"warptune-{name}")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    env = image().env | {each["name"]: each["value"] for each in container.get("env", [])}
    for source in container["envFrom"]:
        env |= SECRETS[source["secretRef"]["name"]]
    return Container(container["args"], env)


class NativeServer(Server):
    """A container's last step, `warptune serve`, but on a free loopback port, and with this database and cluster."""

    def __init__(self, container, folder, db, cluster=None):
        program, *words = container.steps()[-1]
        words = [re.sub(r"^--ray=.*", lambda _: f"--ray={cluster.address}", word) for word in words]
        words += ["--host=127.0.0.1", "--port=0", f"--kernels={SUPPORT / 'kernels/paced.py'}"]
        env = {name: value.replace("/data/", f"{folder}/") for name, value in container.env.items()}
        env |= {"WARPTUNE_DB": db} if db else {}
        if cluster:
            env["RAY_AUTH_TOKEN"] = Path(cluster.env["HOME"], ".ray/auth_token").read_text().strip()
            env |= cluster.env
        self._log = folder / f"serve-{id(self)}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [BIN / program, *words],
                cwd=folder,
                env=os.environ | env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
