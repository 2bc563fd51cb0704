"""Functions of the installed vLLM, taken from its source files without running the rest of it.

`import vllm` would not do. Its MoE module takes many seconds in each process, starts threads and asks the GPU's driver,
none of which a process that forks can afford, and with no GPU it turns the kernels into placeholders.
"""

import ast
import importlib.metadata
import importlib.util
import sys
import sysconfig
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import triton
import triton.language as tl

from warptune.errors import InvalidInput

TRIED_VERSIONS = ("0.35.0",)
AMD_NAMES_FILE = "platforms/rocm.py"
_TRIED = f"The adapters were tried with vLLM {', '.join(TRIED_VERSIONS)}."


def package_folder() -> Path:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        # Not `sys.executable`: a launch reaches this function, so the value would become part of the fingerprint.
        packages = sysconfig.get_path("purelib")
        raise InvalidInput(f"vLLM is not installed in {packages}. Install warptune beside it. {_TRIED}")
    return Path(spec.origin).parent


def unsupported(reason: str) -> InvalidInput:
    try:
        title = f"vLLM {importlib.metadata.version('vllm')}"
    except importlib.metadata.PackageNotFoundError:
        title = "the vLLM"
    return InvalidInput(f"{title} in {package_folder()} cannot be tuned: {reason}. {_TRIED}")


def _statements(file: str) -> list[ast.stmt]:
    try:
        return ast.parse((package_folder() / file).read_bytes()).body
    except (OSError, SyntaxError) as error:
        raise unsupported(f"{file} cannot be read ({error})") from None


@cache
def amd_names() -> dict[int, str]:
    """By PCI device ID."""
    for node in _statements(AMD_NAMES_FILE):
        match node:
            case ast.AnnAssign(target=ast.Name("_ROCM_DEVICE_ID_NAME_MAP"), value=ast.Dict() as table):
                return {int(key, 16): name for key, name in ast.literal_eval(table).items()}
    raise unsupported(f"{AMD_NAMES_FILE} has no table of cards' names")


@cache
def definitions(file: str, name: str) -> list[ast.FunctionDef]:
    """A function of one of vLLM's files, and those of that file which it needs."""
    functions = {node.name: node for node in _statements(file) if isinstance(node, ast.FunctionDef)}
    if name not in functions:
        raise unsupported(f"{file} has no {name}")
    needed = [name]
    for user in needed:
        used = {node.id for node in ast.walk(functions[user]) if isinstance(node, ast.Name)}
        needed += used.intersection(functions).difference(needed)
    return [node for node in functions.values() if node.name in needed]


def load_function(file: str, name: str, imports: Mapping[str, object]) -> Any:
    """`imports` stand for what the file would have imported. Triton finds the source by the file's name and lines."""
    module = ModuleType(f"_vllm_{name}")
    vars(module).update(imports)
    code = compile(ast.Module([*definitions(file, name)], []), package_folder() / file, "exec")
    sys.modules[module.__name__] = module
    try:
        exec(code, vars(module))
    except Exception as error:
        raise unsupported(f"{name} cannot be loaded ({error})") from None
    return getattr(module, name)


@cache
def load_kernel(file: str, name: str, arguments: str) -> Any:
    """`arguments` are the names that it must take, in order."""
    taken = [each.arg for node in definitions(file, name) if node.name == name for each in node.args.args]
    if taken != (known := arguments.split()):
        changes = [f"{each} is new" for each in taken if each not in known]
        changes += [f"{each} is missing" for each in known if each not in taken]
        raise unsupported(f"its {name} has other arguments ({', '.join(changes) or 'their order differs'})")
    return load_function(file, name, {"triton": triton, "tl": tl})
