"""The sample recording's one call, which is of `recorded_program`, and variants of it."""

from pathlib import Path

from warptune._recordings import header_of, members_of, pack_call, read_call, read_manifest
from warptune.tuner.task import Task

SAMPLE = Path(__file__).parents[2] / "releases/0.2.0/recording"


def sample_call():
    return read_call(SAMPLE, *read_manifest(SAMPLE).calls)


def repacked(archive, members=None, **fields):
    own = {name: content for name, content in members_of(archive).items() if name != "call.json"}
    return pack_call(header_of(archive).model_copy(update=fields), own | (members or {}))


def with_grid(archive, statements):
    """They run before each launch, and see its arguments as `meta`."""
    [(name, source)] = [(name, each.decode()) for name, each in members_of(archive).items() if b"cdiv" in each]
    return repacked(archive, {name: source.replace(": ", f": exec({statements!r}, {{'meta': meta}}) or ", 1).encode()})


def task_of(archive, **options):
    header = header_of(archive)
    return Task(kernel=header.kernel, problem=header.problem, recorded_call=archive, **options)
