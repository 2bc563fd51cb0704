"""The package as users install it. It borrows this environment's dependencies, so nothing is downloaded."""

import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.services.command import Command

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]
LIGHT = re.compile("(httpx|pydantic)>")
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]


def run(*words, cwd):
    done = subprocess.run([str(word) for word in words], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder):
    venv.create(folder / "env", symlinks=True)
    return folder / "env/bin/python", next(folder.glob("env/lib/*/site-packages"))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree as it is now, committed or not."""
    copy = tmp_path_factory.mktemp("repository")
    for folder in FOLDERS.values():
        shutil.copytree(ROOT / folder, copy / folder)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--no-verify", "--message=Copy"]):
        run(*git, *words, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source archive, so that this is tested too."""
    built = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", built, repository, cwd=built)
    return next(built.glob("*.whl"))


def test_the_wheel_holds_every_source_file_and_nothing_else(repository, wheel):
    expected = {
        f"{package.replace('.', '/')}/{name}"
        for package, folder in FOLDERS.items()
        for name in run("git", "ls-files", cwd=repository / folder).splitlines()
    }
    expected.remove("warptune/pyproject.toml")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_an_installed_copy_runs_a_job_outside_the_checkout(source, request, tmp_path):
    path = request.getfixturevalue(source)
    python, site = environment(tmp_path)
    # A path in a .pth file does not bring in that folder's own .pth files, so the editable install stays out.
    (site / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    run(python, "-m", "pip", "install", *OFFLINE, path if source == "wheel" else f"git+{path.as_uri()}", cwd=tmp_path)

    location = run(python, "-c", "import warptune.cli; print(warptune.cli.__file__)", cwd=tmp_path)
    assert location.startswith(str(site))
    warptune = Command(tmp_path, "--db=sqlite:///installed.db", program=[tmp_path / "env/bin/warptune"])
    job = warptune.json("tune", "matmul", "m=16", "n=32", "k=32", "--trials=2")
    assert (job["state"], len(job["results"])) == ("succeeded", 1)


@pytest.fixture(scope="module")
def light_wheel(repository, tmp_path_factory):
    built = tmp_path_factory.mktemp("light")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", built, repository / "client", cwd=built)
    return next(built.glob("*.whl"))


def link_dependencies(distribution, site):
    """What it requires, and nothing else of this environment."""
    for wanted in map(Requirement, distribution.requires or ()):
        if not wanted.marker or wanted.marker.evaluate({"extra": ""}):
            needed = metadata.distribution(wanted.name)
            for name in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(needed.locate_file(name))
            link_dependencies(needed, site)


def test_the_light_client_fetches_a_config_with_its_own_dependencies_alone(light_wheel, server, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, light_wheel, cwd=tmp_path)
    [light] = metadata.distributions(path=[str(site)])
    assert set(light.requires) == {each for each in PROJECT["project"]["dependencies"] if LIGHT.match(each)}
    link_dependencies(light, site)
    assert int(run("du", "--summarize", "--dereference", "--bytes", site, cwd=tmp_path).split()[0]) < 20e6
    program = ROOT / "tests/support/cases/light_client.py"
    words = "env", f"PYTHONPATH={site}", sys.executable, "-S", "-P", program, server.url
    assert run(*words, cwd=tmp_path) == "succeeded exact\n"


def test_either_package_works_when_the_other_comes_or_goes(wheel, light_wheel, tmp_path):
    python, site = environment(tmp_path)
    link_dependencies(next(metadata.distributions(path=[str(light_wheel)])), site)

    def after(*words):
        run(sys.executable, "-m", "pip", "--python", python, *words, cwd=tmp_path)
        found = "import importlib.util as u, warptune; warptune.Client; print(bool(u.find_spec('warptune.cli')))"
        return {"True": "whole", "False": "light"}[run(python, "-c", found, cwd=tmp_path).strip()]

    assert after("install", "--no-compile", *OFFLINE, wheel) == "whole"
    assert after("install", *OFFLINE, light_wheel) == "whole"
    assert after("uninstall", "--yes", "warptune") == "light"
    assert after("install", "--no-compile", *OFFLINE, wheel) == "whole"
    assert after("uninstall", "--yes", "warptune-client") == "whole"


def test_every_dependency_is_pinned():
    def names(requirements):
        return {re.match(r"[\w.-]+", requirement)[0].lower() for requirement in requirements}

    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", pin) for pin in pins)
    wanted = PROJECT["project"]["dependencies"] + PROJECT["project"]["optional-dependencies"]["test"]
    assert names(wanted) - names(pins) <= {"pip"}
