"""An `autotune` with Triton's arguments that launches known winners, and times nothing where it has one.

It needs only torch and Triton. `warptune export --format python` writes this file with `WINNERS` filled in, and
warptune's own decorator names kernels, keys and configs with the same functions.
"""

import ast
import copy
import enum
import hashlib
import inspect
import itertools
import json
import math
import numbers
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

# As in Triton, these rule out one config, and any other error is the caller's to see.
CONFIG_ERRORS = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook", "ir_override")
_SAMPLED_CONFIGS = 32

# Triton's names that are not torch's. torch lacks fp8e4b15, which differs from fp8e4nv in its bias.
_TORCH_NAMES = {
    "fp8e4nv": "float8_e4m3fn",
    "fp8e4b15": "float8_e4m3fn",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5": "float8_e5m2",
    "fp8e5b16": "float8_e5m2fnuz",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "int1": "bool",
}


class Winner(NamedTuple):
    triton: str
    problem: dict[str, Any]
    config: dict[str, Any]


class Nameless(Exception):
    """A value that another process could not recognise."""


class ConfigSpace(Sequence[Any]):
    """Every combination of the parameters' values, as `triton.Config`s that are made on demand."""

    def __init__(self, values: Mapping[str, Any], trials: int | None = None, seconds: float | None = None) -> None:
        self.values = {
            name: [*each] if isinstance(each, list | tuple | range) else [each] for name, each in values.items()
        }
        self.trials, self.seconds = trials, seconds
        self._options = [name for name in values if name in LAUNCH_OPTIONS]

    def __len__(self) -> int:
        return math.prod(map(len, self.values.values()))

    def __iter__(self) -> Iterator[Any]:
        return map(self._config, itertools.product(*self.values.values()))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return [self[each] for each in place]
        chosen: list[Any] = []
        for values in reversed(self.values.values()):
            place, at = divmod(place, len(values))
            chosen.insert(0, values[at])
        return self._config(chosen)

    def _config(self, chosen: Iterable[Any]) -> Any:
        kwargs = dict(zip(self.values, chosen, strict=True))
        return triton.Config(kwargs, **{name: kwargs.pop(name) for name in self._options})

    def sample(self, configs: Sequence[Any]) -> list[Any]:
        """The first and some others, always the same, for a tuner that can only time a list."""
        count = min(max(2, self.trials or _SAMPLED_CONFIGS), len(configs))  # Triton does not prune a list of one.
        return [configs[at] for at in [0, *sorted(random.Random(0).sample(range(1, len(configs)), count - 1))]]

    @cached_property
    def _stored(self) -> dict[str, dict[Any, Any]]:
        """Each parameter's values by their stored form, with the launch options that Triton fills in."""
        values = {name: [value] for name, value in triton.Config({}).all_kwargs().items()} | self.values
        stored = {name: {stored_form(name, value): value for value in each} for name, each in values.items()}
        for name, each in values.items():
            if any(stored[name][stored_form(name, value)] != value for value in each):
                raise Nameless(f"two values of {name} have the same stored form")
        return stored

    def parts(self) -> list[dict[str, list[Any]]]:
        """The stored forms, as a union of products: a launch option that is None is left out of a stored config."""
        parts: list[dict[str, list[Any]]] = [{}]
        for name, values in self._stored.items():
            given = [value for value in values if value is not None or name not in LAUNCH_OPTIONS]
            parts = [part | {name: given} for part in parts if given] + (parts if len(given) < len(values) else [])
        return parts

    def find(self, record: Mapping[str, Any]) -> Any:
        with suppress(KeyError):
            config = self._config(self._stored[name][record.get(name)] for name in self.values)
            return config if record_of(config) == record else None
        return None


def pruned(tuner: Any, space: ConfigSpace, kwargs: dict[str, Any]) -> Sequence[Any]:
    """Pruning functions take a list, so only they make a space be listed."""
    if not (tuner.early_config_prune or tuner.perf_model):
        return space
    listing = copy.copy(tuner)
    listing.configs = list(space)
    return list(Autotuner.prune_configs(listing, kwargs))


def find_config(configs: Sequence[Any], record: Mapping[str, Any]) -> Any:
    """The one with this stored form, or None."""
    if hasattr(configs, "find"):  # a space, which may be warptune's where this is an exported module
        return configs.find(record)
    for name, value in record.items():  # far quicker than the stored form of each
        configs = [each for each in configs if type(own := each.kwargs.get(name)) is not int or own == value]
    return next((config for config in configs if record_of(config) == record), None)


def autotune(
    configs: Any = None, *args: Any, space: Any = None, trials: Any = None, seconds: Any = None, **kwargs: Any
) -> Callable[[Any], Any]:
    """`triton.autotune`. For an unknown device or changed code, Triton times the configs, or a sample of `space`."""
    whole = None if space is None else ConfigSpace(space, trials, seconds)

    def decorate(function: Any) -> Any:
        tuner = triton.autotune(whole.sample(whole) if whole else configs, *args, **kwargs)(function)
        tuner.__class__, tuner.warptune_space, tuner.warptune_shipped = _KnowingAutotuner, whole, _known
        return tuner

    return decorate


class _KnowingAutotuner(Autotuner):  # type: ignore[misc]
    """Prunes down to the winner. Triton's own `run` keeps the key, the hooks and the cache."""

    _winner: Any = None

    def prune_configs(self, kwargs: dict[str, Any]) -> Any:
        space = self.warptune_space
        configs = pruned(self, space, kwargs) if space else super().prune_configs(kwargs)
        # `Autotuner.warmup` builds every config, and gives no such option.
        self._winner = _known(self, configs, kwargs) if "warmup" in kwargs else None
        if self._winner is None:
            return space.sample(configs) if space else configs
        # Triton applies `reset_to_zero` after it has tuned, but since 3.8 not where only one config is left.
        self.pre_hook({**self.nargs, **kwargs, **self._winner.all_kwargs()}, reset_only=True)
        return [self._winner]

    def _bench(self, *args: Any, config: Any, **meta: Any) -> Any:
        return [0.0] * 3 if config is self._winner else super()._bench(*args, config=config, **meta)


def _known(tuner: Any, configs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def build(config: Any) -> Any:
        return tuner.fn.run(*tuner.nargs.values(), **{**kwargs, "warmup": True}, **config.all_kwargs())

    device = "cpu-interpreter" if triton.knobs.runtime.interpret else torch.cuda.get_device_name()
    device = " ".join(device.replace("_", " ").split()).casefold()
    winners = WINNERS.get((stored_name(tuner.base_fn), device, source_digest(tuner.fn)), ())
    arguments = tuner.nargs | {name: value for name, value in kwargs.items() if name in tuner.arg_names}
    try:
        ranked = nearest_first(winners, stored_problem(tuner.keys, arguments), configs)
        return next((config for config in ranked if builds(build, config)), None)
    except Nameless:
        return None


def nearest_first(winners: Iterable[Winner], problem: Mapping[str, Any], configs: Sequence[Any]) -> Iterator[Any]:
    """Those of `configs` that won for a key like this one, the nearest key first.

    Integers are compared in doublings, and all else must be equal. A tie goes to this Triton, then to the earlier.
    """

    def sizes(key: Mapping[str, Any]) -> list[float]:
        whole = [value for _, value in sorted(key.items()) if type(value) is int]
        return [math.log2(size) if size > 0 else -1 - math.log2(1 - size) for size in whole]

    ours, our_family = sizes(problem), family_of(problem)
    alike = [winner for winner in winners if family_of(winner.problem) == our_family]
    alike.sort(key=lambda winner: (math.dist(sizes(winner.problem), ours), winner.triton != triton.__version__))
    won = {json.dumps(winner.config, sort_keys=True): winner.config for winner in alike}
    return filter(None, (find_config(configs, record) for record in won.values()))


def family_of(key: Mapping[str, Any]) -> dict[str, Any]:
    return {name: int if type(value) is int else value for name, value in key.items()}


def builds(build: Callable[[Any], Any], config: Any) -> bool:
    """Whether it builds and loads. One with a hook is taken on trust, as the hook may change the caller's tensors."""
    try:
        if not config.pre_hook:
            load(build(config))
    except CONFIG_ERRORS:
        return False
    return True


def load(binary: Any) -> None:
    """The first reading of `run` loads the binary, and raises if it is too large for the GPU."""
    # Triton then leaves a function in the launcher's place, which raises the same when it is called.
    if binary is not None and isinstance(launcher := binary.run, partial):
        launcher()


def stored_name(function: Any) -> str:
    module = function.__module__
    if module in ("__main__", "__mp_main__"):  # A script goes by the name that importing it would give.
        main = sys.modules.get(module)
        spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
        module = spec.name if spec else Path(file).stem if file else "__main__"
    return f"triton:{module}.{function.__name__}"


def stored_problem(keys: Iterable[str], arguments: dict[str, Any]) -> dict[str, Any]:
    """Triton's key, with a name for each part."""
    values = {name: scalar(name, arguments[name]) for name in keys if name in arguments}
    typed = {name: value for name, value in (arguments | tensors_of(arguments)).items() if hasattr(value, "dtype")}
    return values | {f"{name}:dtype": str(value.dtype).removeprefix("torch.") for name, value in typed.items()}


def record_of(config: Any) -> dict[str, Any]:
    values = config.all_kwargs() | ({"pre_hook": config.pre_hook} if config.pre_hook else {})
    return {name: value if type(value) is int else stored_form(name, value) for name, value in values.items()}


def stored_form(name: str, value: Any) -> Any:
    return getattr(value, "__name__", type(value).__name__) if name == "pre_hook" and value else scalar(name, value)


def scalar(name: str, value: Any) -> bool | int | float | str | None:
    if isinstance(value, tl.constexpr | enum.Enum):
        return scalar(name, value.value)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, torch.dtype | tl.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, tuple | list):
        return json.dumps([scalar(name, item) for item in value], separators=(",", ":"))
    if hasattr(value, "arg_names") and hasattr(value, "fn"):  # a jitted function
        return f"{value.fn.__name__}:{source_digest(value)}"
    raise Nameless(f"{name} is a {type(value).__name__}, which has no stored form")


def tensors_of(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Each in the type that the kernel takes it for."""
    return {name: tensor for name, value in flattened(arguments.items()) if (tensor := tensor_of(value)) is not None}


def flattened(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, value in values:
        if isinstance(value, tuple | list):
            yield from flattened((f"{name}[{place}]", item) for place, item in enumerate(value))
        else:
            yield name, value


def tensor_of(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    if not hasattr(getattr(value, "base", None), "data_ptr") or (base := tensor_of(value.base)) is None:
        return None
    if hasattr(value, "dtype"):  # `triton.reinterpret`
        name = str(value.dtype).removeprefix("torch.")
        with suppress(RuntimeError):  # Its strides may not allow a type of another size.
            return base.detach().view(getattr(torch, _TORCH_NAMES.get(name, name)))
    return base


def source_digest(kernel: Any) -> str:
    """Of a kernel's syntax, and of the jitted functions and constants that it reaches.

    Comments, layout, decorators and the versions of Python and Triton do not count.
    """
    parts: list[object] = []
    reached: list[FunctionType] = []

    def visit(value: Any) -> None:
        jitted = value
        while isinstance(jitted, triton.runtime.KernelInterface) and not isinstance(jitted.fn, FunctionType):
            jitted = jitted.fn
        if not any(base.__module__.startswith("triton.runtime.") for base in type(jitted).__mro__):
            with suppress(Nameless):
                parts.append(scalar("", value))
        elif isinstance(function := getattr(jitted, "fn", None), FunctionType):
            if function.__module__.startswith("triton."):
                return
            if function not in reached:
                reached.append(function)
                parts.append(_syntax(node := definition_of(jitted)))
                for each in _values_named(function, node):
                    visit(each)
            parts.append(reached.index(function))

    visit(kernel)
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def definition_of(jitted: Any) -> ast.FunctionDef:
    try:
        source = getattr(jitted, "src", None) or inspect.getsource(jitted.fn)
    except OSError:  # Only the interpreter runs a function that has no source.
        source = f"def {jitted.fn.__name__}(): {jitted.fn.__code__.co_code!r}"
    tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    node = next(each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef))
    node.decorator_list, node.body = [], node.body[ast.get_docstring(node) is not None :]
    return node


def _syntax(node: object) -> object:
    """Unlike `ast.dump`, it leaves out the empty fields that new Pythons add."""
    if isinstance(node, ast.AST):
        fields = {name: _syntax(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return type(node).__name__, fields
    return [*map(_syntax, node)] if isinstance(node, list) else ascii(node)


def _values_named(function: FunctionType, node: ast.FunctionDef) -> Iterator[object]:
    """What it takes from outside: global and enclosed variables, and the attributes of modules among them."""
    code, scope = function.__code__, dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            scope[name] = cell.cell_contents
    for name in (*code.co_varnames, *code.co_cellvars):
        scope.pop(name, None)

    def look_up(each: ast.AST) -> object:
        if isinstance(each, ast.Attribute) and isinstance(module := look_up(each.value), ModuleType):
            return None if module.__name__.partition(".")[0] == "triton" else vars(module).get(each.attr)
        return scope.get(each.id) if isinstance(each, ast.Name) else None

    return (value for each in ast.walk(node) if (value := look_up(each)) is not None)


# By kernel, device and `source_digest`.
WINNERS: dict[tuple[str, str, str], list[Winner]] = {}
