"""Which of a user's files go to the nodes."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from warptune import InvalidInput
from warptune.service.pools.ray import installed_code as software
from warptune.service.pools.ray.bundle import LARGEST_BYTES, Bundle


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Writes files into a folder that is last on the path, as the registry leaves a kernel's."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(files, folder="project"):
        for name, text in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(text)
        sys.path.append(str(tmp_path / folder))
        importlib.invalidate_caches()
        return tmp_path / folder

    return write


def packed(folder, *sources):
    return sorted(str(Path(name).relative_to(folder)) for name in Bundle.pack(list(map(str, sources))).files)


def test_a_file_takes_what_it_imports_and_nothing_else(tree):
    wanted = {
        "kernel.py": "import json, pytest, warptune, first\ndef launch():\n    from toolbox.inner import x\n",
        "first.py": "import kernel, second, not_installed",
        "second.py": "",
        "toolbox/inner.py": "x = 1",
        "toolbox/python2.py": "print 'unused'",
        "toolbox/table.csv": "1,2",
    }
    others = ["unrelated.py", "secrets.txt", "pytest/__init__.py", "toolbox/.env", "toolbox/__pycache__/inner.pyc"]
    folder = tree(wanted | dict.fromkeys(others, ""))
    assert packed(folder, folder / "kernel.py") == sorted(wanted)


def test_a_neighbour_that_no_statement_names_goes_if_it_was_loaded(tree, monkeypatch):
    folder = tree({"kernel.py": "", "lib/chosen_by_name.py": "", ".venv/site-packages/a_library.py": ""})
    for place, name in (("lib", "chosen_by_name"), (".venv/site-packages", "a_library")):
        sys.path.append(str(folder / place))
        importlib.import_module(name)
        monkeypatch.setitem(sys.modules, name, sys.modules.pop(name))
    assert packed(folder, folder / "kernel.py") == ["kernel.py", "lib/chosen_by_name.py"]


@pytest.mark.parametrize(("place", "neighbours"), [("project", ["beside.py"]), ("site-packages", [])])
def test_a_module_takes_its_package_but_no_installed_library(tree, place, neighbours):
    folder = tree({"ours/__init__.py": "", "ours/kernel.py": "import beside", "beside.py": ""}, place)
    assert packed(folder, "ours.kernel") == [*neighbours, "ours/__init__.py", "ours/kernel.py"]


def test_too_much_is_refused_and_the_file_named(tree):
    folder = tree({"heavy/__init__.py": ""})
    with (folder / "heavy/weights.bin").open("wb") as weights:
        weights.truncate(LARGEST_BYTES + 1)
    with pytest.raises(InvalidInput, match=r"64 MiB.*weights\.bin"):
        Bundle.pack(["heavy"])


def test_a_nodes_workers_share_one_copy_of_each_version(tree):
    kernel = tree({"kernel.py": "old = 1"}) / "kernel.py"
    old = Bundle.pack([str(kernel)])
    kernel.write_text("new = 1")
    new = Bundle.pack([str(kernel)])
    with ThreadPoolExecutor(8) as workers:
        folders = set(workers.map(Bundle.unpack, [old, new] * 8))
    assert folders == set(old.unpack().parent.iterdir())
    assert [Path(each.sources_in(each.unpack())[0]).read_text() for each in (old, new)] == ["old = 1", "new = 1"]


def test_an_entry_points_package_is_compared(tree):
    without = software.installed_code()
    folder = tree(
        {
            "plugged/__init__.py": "",
            "plugged-1.dist-info/METADATA": "Name: plugged\nVersion: 1\n",
            "plugged-1.dist-info/entry_points.txt": "[warptune.kernels]\nnorm = plugged:Norm\n",
        }
    )
    ours = software.installed_code()
    assert software.differences(software.installed_code(), ours) == []
    assert software.differences(without, ours) == ["lacks the entry point norm"]
    (folder / "plugged/__init__.py").write_text("changed = True")
    assert software.differences(software.installed_code(), ours) == ["other code for the entry point norm"]
