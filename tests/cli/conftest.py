import pytest
from support.services.command import NOISY_KERNEL, Command, without
from support.services.server import TEST_KERNELS, Server


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """One for each file, as what a file publishes would show in the next one's lists."""
    with Server(tmp_path_factory.mktemp("cli-server"), kernels=(*TEST_KERNELS, NOISY_KERNEL)) as running:
        yield running


@pytest.fixture
def remote(service, tmp_path):
    """The command against a service, on a machine that has only what a client needs."""
    program = without("torch", "triton", "fastapi", "sqlalchemy", "optuna", "numpy")
    return Command(tmp_path, "--server", service.url, program=program)


@pytest.fixture
def local(tmp_path):
    """The command by itself, on a new database."""
    sources = [f"--kernels={source}" for source in (*TEST_KERNELS, NOISY_KERNEL)]
    return Command(tmp_path, *sources, env={"WARPTUNE_DB": f"sqlite:///{tmp_path}/local.db"})
