"""The configs among which one call chooses: a pruned list, or a space that is too large to list."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from warptune.errors import InvalidInput
from warptune.records import Config, Scalar
from warptune.runtime.autotuning.standalone import LAUNCH_OPTIONS, ConfigSpace, Nameless, pruned, stored_form

_MOST_PRUNED = 1_000_000
_ABSENT = ...


class Candidates:
    """`configs` is a list, or the space itself where nothing prunes it. With a `space`, they are to be searched."""

    def __init__(self, configs: Sequence[Any], space: ConfigSpace | None = None) -> None:
        self.configs, self.space = configs, space

    @classmethod
    def of(cls, tuner: Any, kwargs: dict[str, Any]) -> "Candidates":
        """`tuner.nargs` must be set, as the pruning functions read it."""
        if (space := getattr(tuner, "warptune_space", None)) is None:
            return cls(list(dict.fromkeys(tuner.prune_configs(kwargs))) or tuner.configs[:1])
        if (tuner.early_config_prune or tuner.perf_model) and len(space) > _MOST_PRUNED:
            limit = f"a space with prune_configs_by is listed, so it may have {_MOST_PRUNED:,} configs"
            raise InvalidInput(f"{limit}, and that of {tuner.base_fn.__name__} has {len(space):,}", "space")
        try:
            space.parts()
        except Nameless as reason:
            raise InvalidInput(f"space: {reason}", "space") from None
        return cls(pruned(tuner, space, kwargs) or space[:1], space)

    @property
    def parameters(self) -> set[str]:
        return {*_names_in(self.configs[:1] if self.configs is self.space else self.configs)}

    @cached_property
    def records(self) -> list[Config] | None:
        """The stored form of each config. None for a whole space."""
        if self.configs is self.space:
            return None
        columns = self._columns
        return [
            {name: value for name, value in zip(columns, row, strict=True) if value is not _ABSENT}
            for row in zip(*columns.values(), strict=True)
        ]

    @property
    def parts(self) -> list[dict[str, list[Scalar]]]:
        """With `records`, what `PlainSpace` takes."""
        from warptune.tuner.search.plain import parts_of  # Optuna and SciPy are slow to load.

        return self.space.parts() if self.space and self.configs is self.space else parts_of(self.records or ())

    def find(self, record: Config) -> Any:
        """The config with this stored form, or None."""
        if self.space and self.configs is self.space:
            return self.space.find(record)
        row = tuple(record.get(name, _ABSENT) for name in self._columns)
        return self._by_row.get(row) if record.keys() <= self._columns.keys() else None

    @cached_property
    def description(self) -> list[object]:
        """For the fingerprint. The order of a list does not count, and a larger budget must search again."""
        budget = [self.space.trials, self.space.seconds] if self.space else []
        if self.space and self.configs is self.space:
            return [self.space.parts(), *budget]
        names = sorted(self._columns)
        rows = zip(*(self._columns[name] for name in names), strict=True)
        return [names, "".join(sorted(map(ascii, rows))), *budget]

    @cached_property
    def _columns(self) -> dict[str, list[Any]]:
        """The stored forms by parameter, which is far quicker than by config for what pruning leaves of a space."""
        columns = {}
        for name in dict.fromkeys([*_names_in(self.configs), *LAUNCH_OPTIONS]):
            values = _values_of(name, self.configs)
            distinct = dict(zip(map(id, values), values, strict=True))
            distinct.pop(id(_ABSENT), None)
            if distinct:
                stored = {at: stored_form(name, value) for at, value in distinct.items()}
                columns[name] = [*map(stored.get, map(id, values), values)]
        return columns

    @cached_property
    def _by_row(self) -> dict[tuple[Any, ...], Any]:
        """Of configs with one stored form, the first."""
        rows = zip(*map(reversed, self._columns.values()), strict=True)
        return dict(zip(rows, reversed(self.configs), strict=True))


def _names_in(configs: Sequence[Any]) -> list[str]:
    return [*dict.fromkeys(chain.from_iterable(config.kwargs for config in configs))]


def _values_of(name: str, configs: Sequence[Any]) -> list[Any]:
    """As `Config.all_kwargs` has them, with the hook."""
    if name not in LAUNCH_OPTIONS:
        return [config.kwargs.get(name, _ABSENT) for config in configs]
    return [each.kwargs.get(name, _ABSENT) if (value := getattr(each, name)) is None else value for each in configs]
