"""Reading and writing the user's files, with errors that name the file and the line."""

import codecs
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from warptune._arguments import unique_names
from warptune.errors import InvalidInput

_BETWEEN_VALUES = re.compile(r"(?:[\s\ufeff\x1a]+|(?:#|//|```)[^\n]*)*")
_DECODER = json.JSONDecoder(object_pairs_hook=unique_names)


def place(path: Path, line: int) -> str:
    return f"{'standard input' if str(path) == '-' else path}, line {line}"


@contextmanager
def file_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"cannot {action} {path}: {error.strerror or error}") from None


def read_text(path: Path, most_mib: int) -> str:
    """The file's text, whichever encoding and line ends it was saved with. `-` is standard input."""
    with file_errors("read", path), sys.stdin.buffer if str(path) == "-" else path.open("rb") as stream:
        content = stream.read(most_mib * 2**20 + 1)
    if len(content) > most_mib * 2**20:
        raise InvalidInput(f"{path} is larger than {most_mib} MiB; split it")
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


def is_json(text: str) -> bool:
    return text.startswith(("{", "["), _skip(text, 0))


def json_records(text: str) -> Iterator[tuple[int, Any]]:
    """Each value of JSON Lines or item of a JSON array, with its first line. A broken one comes as a ValueError."""
    at, counted_to, line, in_array = 0, 0, 1, False
    while (at := _skip(text, at)) < len(text):
        line, counted_to = line + text.count("\n", counted_to, at), at
        if text[at] in (",]" if in_array else ",["):
            in_array, at = text[at] == "[" or (in_array and text[at] == ","), at + 1
            continue
        try:
            value, at = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            value = ValueError(f"not valid JSON: {getattr(error, 'msg', error)}")
            next_record = text.find("\n{", at)
            at, in_array = (len(text) if next_record < 0 else next_record), False
        yield line, value
    if in_array:
        yield line, ValueError("the file ends before its closing ]")


def _skip(text: str, at: int) -> int:
    found = _BETWEEN_VALUES.match(text, at)
    return found.end() if found else at


def write_file(path: Path, content: bytes) -> None:
    with file_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
