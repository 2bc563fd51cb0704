"""A real Ray cluster on loopback. Ray is started here and nowhere else, as its defaults contact other hosts."""

import os
import shutil
import tempfile
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest

LOOPBACK = "127.0.0.1"
_STARTS = 3
# Ray's own failure detection, sooner than its 15 s and more.
_QUICK = {"health_check_period_ms": 500, "health_check_failure_threshold": 4}


def ray_environment(home):
    """For every process that imports Ray. Without the file, a head asks the clouds' metadata addresses where it is."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "XDG_CACHE_HOME": f"{home}/cache",
        "RAY_TMPDIR": str(home),
        "RAY_ADDRESS": "",
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Cluster:
    """A context manager around a head with no GPU. Give `.env` to each process that joins `.address`."""

    def __enter__(self):
        if os.environ.get("CI") == "true":
            assert not _has_a_route_out(), "in CI, Ray runs only under tests/support/loopback_only"
        # Not pytest's folder: a socket's path must be short.
        self._home = tempfile.mkdtemp(prefix="wt-ray-", dir="/tmp")
        self.env = ray_environment(self._home)
        self.nodes = {}
        try:
            with mock.patch.dict(os.environ, self.env):
                from ray import cluster_utils
                from ray._private import ray_constants

                assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported without `ray_environment`"
                self._ray = cluster_utils.Cluster(shutdown_at_exit=False)
            self.add_node("head", gpus=0, _system_config=_QUICK, no_monitor=True)
        except BaseException:
            self.__exit__()
            raise
        self.address = self._ray.gcs_address
        return self

    def __exit__(self, *exception):
        for name in reversed(list(self.nodes)):
            self.kill_node(name)
        shutil.rmtree(self._home, ignore_errors=True)

    def add_node(self, name, gpus=1, env=None, **options):
        """Its GPUs are numbers only. Ray allows a node 30 s to start, which a starved machine may miss."""
        for tries_left in reversed(range(_STARTS)):
            others = set(psutil.Process().children())
            try:
                self._start_node(name, gpus, env, options)
                return
            except Exception as error:
                for child in set(psutil.Process().children()) - others:
                    with suppress(psutil.NoSuchProcess):
                        kill_all([child, *child.children(recursive=True)])
                if not tries_left or "timed out" not in str(error).lower():
                    raise
                warnings.warn(f"starting the node {name} again: {error}", stacklevel=2)

    def _start_node(self, name, gpus, env, options):
        with mock.patch.dict(os.environ, self.env | (env or {})):
            # Ray picks a node's GPUs from those that this lists, and the tests leave it empty.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(str(100 + index) for index in range(gpus))
            self.nodes[name] = self._ray.add_node(
                node_name=name,
                node_ip_address=LOOPBACK,
                num_cpus=0,
                num_gpus=gpus,
                include_dashboard=False,
                include_log_monitor=False,
                **options,
            )

    def kill_node(self, name):
        """As a power cut does."""
        kill_all(self.processes(name))
        with mock.patch.dict(os.environ, self.env):
            self.nodes.pop(name).kill_all_processes(check_alive=False, allow_graceful=False, wait=True)

    def processes(self, name):
        found = []
        for started in self.nodes[name].all_processes.values():
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(started[0].process.pid)
                found += [parent, *parent.children(recursive=True)]
        return found

    def workers(self, *names):
        """warptune's worker processes, without their children, on these nodes or on all."""
        found = []
        for process in (process for name in names or self.nodes for process in self.processes(name)):
            with suppress(psutil.NoSuchProcess):
                if is_worker(process) and not is_worker(psutil.Process(process.ppid())):
                    found.append(process)
        return found

    @contextmanager
    def joined(self):
        """Makes this process a driver."""
        with mock.patch.dict(os.environ, self.env):
            from warptune.service.pools.ray.cluster import joined

            with joined(self.address):
                yield


def is_worker(process):
    """True of a worker's children too."""
    with suppress(psutil.NoSuchProcess):
        return "warptune.tuner.process.worker_process" in process.cmdline()
    return False


def _has_a_route_out():
    """A new namespace may list tunnel devices too, but they are down."""
    return any(stats.isup and name != "lo" for name, stats in psutil.net_if_stats().items())


@contextmanager
def three_nodes():
    """The head, and `one` and `two` with a GPU each."""
    with Cluster() as cluster:
        cluster.add_node("one")
        cluster.add_node("two")
        yield cluster


@pytest.fixture(scope="module")
def ray_cluster():
    """Leave it with the nodes that it came with."""
    with three_nodes() as cluster:
        yield cluster
