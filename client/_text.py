"""Reading a user's text file, however it was saved."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from pathlib import Path

from warptune.errors import InvalidInput

_GZIP = b"\x1f\x8b"


def read_text(path: Path, most_mib: int) -> str:
    """In any Unicode encoding or Windows-1252, with any line ends, and gzipped or not. `-` is standard input."""
    most = most_mib * 2**20
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as stream:
            content = stream.read(most + 1)
        if content.startswith(_GZIP) and len(content) <= most:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(most + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > most:
        raise InvalidInput(f"{path} is larger than {most_mib} MiB")
    try:
        text = content.decode(_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InvalidInput(f"{path} is not a text file; unpack it, or save it as text")
    return re.sub(r"\r*\n|\r", "\n", text.removeprefix("\ufeff").rstrip("\x1a"))


def _encoding(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return json.detect_encoding(content)
