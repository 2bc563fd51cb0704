"""A user's file reads the same in each encoding that the manual names."""

import gzip
import json
import random

import pytest

from warptune import InvalidInput
from warptune._text import read_text

# A leading + stands for a byte order mark.
UNICODE = ["utf-8", "+utf-8", "utf-16-le", "+utf-16-le", "utf-16-be", "+utf-16-be", "+utf-32-le"]
WESTERN = ["Größe", "é", "µs", "×", "€", "–", "4\xa0096", "™", "°", "naïve café", "q_proj"]
OTHER = ["模型", "🙂", "Привет", "한글", "Ω"]


def encoded(text, encoding):
    return (("\ufeff" if encoding.startswith("+") else "") + text).encode(encoding.removeprefix("+"))


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "file").write_bytes(content)
        return read_text(tmp_path / "file", 16)

    return read


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_short_files_with_few_letters_outside_ascii_read_unchanged(read, encoding):
    chance, words = random.Random(0), WESTERN if encoding == "cp1252" else WESTERN + OTHER
    for word in words:
        for rows in (0, 1, 30):
            plain = "".join(f"{chance.randrange(9999)},a\n" for _ in range(rows))
            for text in (f"m,note\n{plain}1,{word}", json.dumps({"m": rows, "note": word}, ensure_ascii=False)):
                assert read(encoded(text, encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "+utf-8", "+utf-16-le", "+utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["", "{}", "m\n1", "BM,BN\n1,2\n"])
def test_the_shortest_files_read_unchanged(read, encoding, text):
    assert read(encoded(text, encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_late_letter_outside_ascii_decides_the_encoding(read, encoding):
    text = "m,note\n" + "1,a\n" * 100_000 + "2,Größe\n"
    assert read(gzip.compress(text.encode(encoding))) == text


@pytest.mark.parametrize("content", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", bytes(range(256)), b"1,2\n" * 1000 + b"\0"])
def test_a_binary_file_is_refused(read, content):
    with pytest.raises(InvalidInput, match="not a text file"):
        read(content)
