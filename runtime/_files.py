"""Files that several processes may write and read at once."""

import uuid
from pathlib import Path


def replace_file(file: Path, content: bytes) -> None:
    """A reader sees the old content or the new, and never a part."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.parent / f".{file.name}.{uuid.uuid4().hex}"
    try:
        draft.write_bytes(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
