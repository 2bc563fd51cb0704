"""Reading a user's text file, however it was saved."""

import gzip
import io
import re
import sys
import zlib
from pathlib import Path

import chardet

from warptune.errors import InvalidInput

_GZIP = b"\x1f\x8b"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def file_name(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def read_text(path: Path, most_mib: int) -> str:
    """In UTF-8, -16, -32 or Windows-1252, with any line ends, and gzipped or not. `-` is standard input."""
    most, name = most_mib * 2**20, file_name(path)
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as stream:
            content = stream.read(most + 1)
        if content.startswith(_GZIP) and len(content) <= most:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(most + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > most:
        raise InvalidInput(f"{name} is larger than {most_mib} MiB")
    # The whole file is examined, as its first letter outside ASCII may come late.
    encoding = chardet.detect(content, max_bytes=most, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None or "\0" in (text := content.decode(encoding, errors="replace")):
        raise InvalidInput(f"{name} is not a text file; unpack it, or save it as text")
    return re.sub(r"\r*\n|\r", "\n", text.rstrip("\x1a"))
