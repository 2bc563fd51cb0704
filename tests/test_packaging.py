"""The package as users install it. It borrows this environment's dependencies, so nothing is downloaded."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from support.services.command import Command

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = PROJECT["tool"]["setuptools"]["package-dir"]


def run(*words, cwd):
    done = subprocess.run([str(word) for word in words], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_an_installed_copy_runs_a_job_outside_the_checkout(source, request, tmp_path):
    path = request.getfixturevalue(source)
    venv.create(tmp_path / "env", symlinks=True)
    python, (site,) = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    # A path in a .pth file does not bring in that folder's own .pth files, so the editable install stays out.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, path if source == "wheel" else f"git+{path.as_uri()}", cwd=tmp_path)

    location = run(python, "-c", "import warptune.cli; print(warptune.cli.__file__)", cwd=tmp_path)
    assert location.startswith(str(site))
    warptune = Command(tmp_path, "--db=sqlite:///installed.db", program=[tmp_path / "env/bin/warptune"])
    job = warptune.json("tune", "matmul", "m=16", "n=32", "k=32", "--trials=2")
    assert (job["state"], len(job["results"])) == ("succeeded", 1)


def test_every_dependency_is_pinned():
    def names(requirements):
        return {re.match(r"[\w.-]+", requirement)[0].lower() for requirement in requirements}

    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", pin) for pin in pins)
    wanted = PROJECT["project"]["dependencies"] + PROJECT["project"]["optional-dependencies"]["test"]
    assert names(wanted) - names(pins) <= {"pip"}
