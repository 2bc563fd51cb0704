"""Finding users' kernels."""

import sys

import pytest

from warptune import InvalidInput, NotFound
from warptune.kernels.core.describe import describe
from warptune.kernels.core.registry import Registry

HEADER = "import pydantic\nfrom warptune.kernels import Kernel\nfrom support.kernels import tiny\n"
MINE = HEADER + "class Mine(tiny.Tiny):\n    name = 'mine'\n"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site")
    (tmp_path / "site").mkdir()
    yield
    for name in [name for name, module in sys.modules.items() if str(tmp_path) in str(vars(module).get("__file__"))]:
        del sys.modules[name]


@pytest.mark.parametrize("name", ["mine.py", "my kernels-2.py", "json.py"])
def test_a_file_is_loaded_once_and_remembered_by_its_absolute_path(tmp_path, name):
    (tmp_path / name).write_bytes(MINE.replace("\n", "\r\n").encode("utf-8-sig"))
    registry = Registry([name, f"./{name}"])
    assert [kernel.name for kernel in registry].count("mine") == 1
    assert registry.source_of("mine") == str(tmp_path / name)
    assert registry.source_of("matmul") is None
    assert hasattr(sys.modules["json"], "loads")


def test_a_module_is_loaded_by_name():
    assert Registry(["support.kernels.tiny"]).source_of("tiny") == "support.kernels.tiny"


@pytest.mark.parametrize("target", ["plugin", "plugin:Mine"])
def test_an_entry_point_needs_no_flag(tmp_path, target):
    (tmp_path / "site/plugin.py").write_text(MINE)
    (info := tmp_path / "site/plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[warptune.kernels]\nmine = {target}\n")
    registry = Registry()
    assert type(registry.get("mine")).__module__ == "plugin"
    assert registry.source_of("mine") is None


def with_field(declaration):
    return f"{MINE}    class Problem(pydantic.BaseModel):\n        {declaration}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no such file"),
        ("def broken(:", r"SyntaxError[^(]*\(bad.py, line 1\)$"),
        ("\n1 / 0", r"ZeroDivisionError.*\(bad.py, line 2\)"),
        ("raise SystemExit(3)", "SystemExit"),
        (HEADER, "no subclass"),
        (MINE.replace("'mine'", "'matmul'"), "is taken by Matmul"),
        (MINE.replace("'mine'", "'a/b'"), "name must be"),
        (MINE.replace("tiny.Tiny", "Kernel"), "lacks inputs, launch, output, reference, space"),
        (MINE.replace("class ", "import dataclasses\n@dataclasses.dataclass\nclass "), "must be hashable"),
        (MINE + "    Problem = dict", "must be a Pydantic model"),
        (with_field("device: str"), "field 'device'"),
        (with_field("_triton: str"), "field '_triton'"),
        (with_field("shape: list[int] | None"), "shape must be a scalar"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, text, message):
    if text is not None:
        (tmp_path / "bad.py").write_text(text)
    with pytest.raises(InvalidInput, match=f"cannot load kernels from bad.py: .*{message}"):
        Registry(["bad.py"])


def test_an_unknown_kernel_gets_the_closest_name():
    with pytest.raises(NotFound, match="Did you mean 'matmul'"):
        Registry().get("matmull")


def test_a_description_has_the_schema_a_space_for_each_target_and_the_source():
    info = describe(Registry(["support.kernels.tiny"]).get("tiny"), detail=True)
    assert info.problem_schema["required"] == ["n"]
    assert {"sm_90", "gfx942"} <= {implementation.target for implementation in info.spaces}
    assert "class Tiny" in info.source["support.kernels.tiny"]
