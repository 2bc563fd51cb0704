"""`--ray` with no cluster to join. Whatever the address, none is started."""

import socket
import sys

import pytest
from support.services.command import Command, without
from support.services.ray_cluster import ray_environment

from warptune import InvalidInput, Unavailable
from warptune.service.scheduler.modes import serving


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """For starts that must fail before Ray is imported, or the database touched."""
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("warptune.service.pools.ray.cluster.find_spec", lambda name: True)
    yield lambda ray, **options: serving(f"sqlite:///{tmp_path}/warptune.db", ray=ray, **options).__enter__()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "address", ["", " ", "local", "127.0.0.1", ":6379", "127.0.0.1:0", "127.0.0.1:65536", "ray://127.0.0.1:10001"]
)
def test_a_bad_address_is_refused(serve, address):
    with pytest.raises(InvalidInput, match=r"--ray takes .*HOST:PORT"):
        serve(address)


def test_auto_does_not_let_the_environment_start_a_cluster(serve, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(InvalidInput, match=r"RAY_ADDRESS takes .* not 'local'"):
        serve("auto")


def test_a_closed_port_is_named(serve):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(Unavailable, match=f"no Ray cluster answers at {address}: Connection refused"):
            serve(address)


def test_a_replica_takes_no_cluster(serve):
    with pytest.raises(InvalidInput, match="--ray or --no-workers"):
        serve("auto", workers=False)


def test_a_missing_ray_names_the_extra(tmp_path):
    ended = Command(tmp_path, program=without("ray"))("serve", "--port=0", "--ray=auto", status=2)
    assert "warptune[ray]" in ended.stderr


def test_a_port_that_is_not_rays_is_given_up_and_no_later_call_starts_a_cluster(tmp_path):
    code = (
        "import sys; from warptune import Unavailable; from warptune.service.pools.ray.cluster import joined\n"
        "try: joined(sys.argv[1]).__enter__()\n"
        "except Unavailable as error: print(error)\n"
        "import ray; ray.init = lambda *_, **__: sys.exit('it was about to start a cluster')\n"
        "try: ray.nodes()\n"
        "except ray.exceptions.RaySystemError: pass\n"
    )
    brief = {"RAY_AUTH_MODE": "disabled", "RAY_NUM_REDIS_GET_RETRIES": "1", "RAY_py_gcs_connect_timeout_s": "1"}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        ended = Command(tmp_path, program=(sys.executable, "-c", code), env=ray_environment(tmp_path) | brief)(address)
    assert f"the Ray cluster at {address} cannot be joined: no Ray head answers there" in ended.stdout
