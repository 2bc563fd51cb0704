"""Reading JSON Lines and JSON arrays record by record, so that an error names its line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from warptune._arguments import unique_names
from warptune._text import file_name

_BETWEEN_VALUES = re.compile(r"(?:[\s\ufeff\x1a]+|(?:#|//|```)[^\n]*)*")
_BRACKETED_WORDS = re.compile(r"\[[^\W\d]|[\[{]\w[\w .-]*[\]}]")
_FIRST_RECORD = re.compile(r'\[?\s*\{\s*"')
_DECODER = json.JSONDecoder(object_pairs_hook=unique_names)


class _Unnumbered(str):
    """`JSONDecodeError` finds its line and column by scanning the text from its start, for each broken record."""

    def count(self, *arguments: object) -> int:
        return 0

    rfind = count


def file_line(path: Path, line: int) -> str:
    return f"{file_name(path)}, line {line}"


def is_json(text: str) -> bool:
    """A title may start with a word in brackets."""
    at = _skip(text, 0)
    return text.startswith(("{", "["), at) and not _BRACKETED_WORDS.match(text, at)


def without_json_title(text: str) -> str:
    """Blanks one line of words above JSON. Any other text stays as it is."""
    start = _skip(text, 0)
    title = text[start:].partition("\n")[0]
    end = start + len(title)
    if is_json(title) or '":' in title or not _FIRST_RECORD.match(text, _skip(text, end)):
        return text
    return text[:start] + text[end:]


def json_records(text: str) -> Iterator[tuple[int, Any]]:
    """Each value of JSON Lines or item of a JSON array, with its first line. A broken one comes as a ValueError."""
    at, counted_to, line, in_array = 0, 0, 1, False
    unnumbered = _Unnumbered(text)
    while (at := _skip(text, at)) < len(text):
        line, counted_to = line + text.count("\n", counted_to, at), at
        if text[at] in (",]" if in_array else ",["):
            in_array, at = text[at] == "[" or (in_array and text[at] == ","), at + 1
            continue
        try:
            value, at = _DECODER.raw_decode(unnumbered, at)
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
