import ast
import sys

import pytest
from support.cases import shipping
from support.services.child import child_python
from support.services.command import Command


@pytest.fixture(scope="module", params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def tuned(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipping")
    env = {"WARPTUNE_DB": f"sqlite:///{folder}/a.db"}
    with child_python(**env, TRITON_INTERPRET=str(int(request.param == "interpreter"))) as run:
        run(shipping.tune, folder)
        yield folder, run, Command(folder, env=env)


def test_an_exported_module_launches_the_nearest_winner_and_imports_no_warptune(tuned):
    folder, run, warptune = tuned
    exported = warptune("export", "--format=python").stdout
    imports = [node for node in ast.walk(ast.parse(exported)) if isinstance(node, ast.Import | ast.ImportFrom)]
    packages = {getattr(node, "module", node.names[0].name).partition(".")[0] for node in imports}
    assert packages - sys.stdlib_module_names == {"torch", "triton"}
    run(shipping.takes_the_nearest_winner, folder, exported)


def test_never_takes_the_nearest_winner_or_else_the_first_config(tuned):
    folder, run, _ = tuned
    run(shipping.takes_the_nearest_winner, folder, None)


def test_launch_runs_a_kernel_with_the_config_that_the_command_tuned(tuned):
    folder, run, warptune = tuned
    (folder / "scale.py").write_text(shipping.KERNEL)
    warptune("tune", "scale", "n=8", "--only=block=32", "--kernels=scale.py")
    run(shipping.launches_with_the_tuned_config, folder)
