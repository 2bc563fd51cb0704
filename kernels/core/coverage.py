"""A few configs that between them exercise a whole space."""

from contextlib import suppress

from warptune.errors import InvalidInput
from warptune.kernels.core.space import Space, config_key
from warptune.records import Config


def covering_configs(space: Space, every_value: bool) -> list[Config]:
    """A legal config of each implementation and, if asked, one with each value of each parameter that has any."""
    found: dict[str, Config] = {}
    for part in space.parts:
        fixed = {name: values[0] for name, values in part.items() if len(values) == 1}
        changes = [{name: value} for name, values in part.items() for value in values] if every_value else []
        own: list[Config] = []
        for change in ({}, *changes):
            if not any(change.items() <= config.items() for config in own):
                # Changing one that was found is far quicker than a search, and often shares its build.
                legal = (config | change for config in own if not space.rejects_member(config | change))
                near = next(legal, None)
                with suppress(InvalidInput):
                    own.append(near or space.complete(fixed | change))
            if not own:
                break  # the implementation cannot run this problem
        found |= {config_key(config): config for config in own}
    return list(found.values())
