"""From words and files to problems."""

import gzip
import io
import json
import os
import pty
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warptune import InvalidInput, KernelInfo
from warptune._arguments import combine, parse_config, parse_one_problem, parse_sweep
from warptune.cli._json_lines import json_records
from warptune.cli._problems.files import ProblemFile
from warptune.cli._problems.typed import read_sweep

FIELDS = {"m": {"type": "integer"}, "head_dim": {"type": "integer"}, "dtype": {"type": "string"}}
KERNEL = KernelInfo(name="toy", problem_schema={"properties": FIELDS})


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "f").write_bytes(content if isinstance(content, bytes) else content.encode())
        problems = ProblemFile(tmp_path / "f", KERNEL.name).problems(KERNEL)
        return [{name: str(value) for name, value in problem.items()} for _, problem in problems]

    return read


def test_words_override_each_base_and_repeats_are_dropped():
    bases = [{"m": 1, "n": 8}, {"m": 2, "n": 8}, {"m": 2, "n": 9}]
    assert combine(bases, parse_sweep(["m=5,6,5"])) == [
        (0, {"m": "5", "n": 8}),
        (0, {"m": "6", "n": 8}),
        (2, {"m": "5", "n": 9}),
        (2, {"m": "6", "n": 9}),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["m"], "name=value"),
        (["=1"], "name=value"),
        (["m=1,,2"], "name=value"),
        (["m=1", "m=2"], "twice"),
        ([f"{name}=0,1,2,3,4,5,6,7,8,9" for name in "abcdefghijkl"], "1,000,000,000,000 problems"),
    ],
)
def test_bad_words_are_refused(words, message):
    with pytest.raises(InvalidInput, match=message):
        parse_sweep(words)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("k=14,336", "Write k=14336 for one"),
        ("k=16,384", "Write k=16384 for one"),
        ("k=4,096", "write 4096"),
        ("k=1,16,11,008", "write 4096"),
        ("k=14,336,", ["14", "336"]),
        ("k=128,384", ["128", "384"]),
        ("k=16,128,768", ["16", "128", "768"]),
        ("k=64,128", ["64", "128"]),
        ("k=100,200,300", ["100", "200", "300"]),
        ("k=1,16,128", ["1", "16", "128"]),
    ],
)
def test_in_a_script_a_comma_separates_values_unless_one_number_is_likelier(word, expected):
    if isinstance(expected, list):
        assert read_sweep([word]) == {"k": expected}
    else:
        with pytest.raises(InvalidInput, match=expected):
            read_sweep([word])


@pytest.mark.parametrize(("answer", "expected"), [("1", ["128256"]), ("2", ["128", "256"]), ("", None)])
def test_a_terminal_is_asked_which_reading_is_meant(monkeypatch, answer, expected):
    ours, theirs = pty.openpty()
    with open(ours, "r+b", 0) as screen, open(theirs) as keys, open(os.dup(theirs), "w") as output:
        monkeypatch.setattr("sys.stdin", keys)
        monkeypatch.setattr("sys.stderr", output)
        screen.write(f"{answer}\n".encode())
        if expected:
            assert read_sweep(["m=1,16", "n=128,256"]) == {"m": ["1", "16"], "n": expected}
        else:
            with pytest.raises(InvalidInput, match="nothing was queued"):
                read_sweep(["n=128,256"])
        shown = b""
        while b"[1/2]" not in shown:
            shown += screen.read(1000)
        assert re.search(r"1 +128256\s+2 +128 and 256", shown.decode())


def test_a_verb_for_one_problem_says_how_to_write_the_number():
    with pytest.raises(InvalidInput, match="write k=14336"):
        parse_one_problem(["k=14,336"])


@pytest.mark.parametrize("text", ["a=1", "[]", '{"a": [1]}', '{"a": NaN}', '{"a": 1, "a": 2}', "[" * 9999])
def test_a_config_is_one_flat_object(text):
    with pytest.raises(InvalidInput, match="--config"):
        parse_config(text)


CLEAN = "m,head_dim,dtype\n4096,64,bf16\n1,128,\n"
RECORDS = [{"m": 4096, "head_dim": 64, "dtype": "bf16"}, {"m": 1, "head_dim": 128}]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("4096", "4.096"),
        "Größen, m first\n\n".encode("cp1252") + CLEAN.encode(),
        ' M , Head Dim ,"DTYPE",\n"4,096", 64 , bf16,\n,,,\n# decode\nm,head_dim,dtype,\n1,128',
        "```csv\nLayer,m,head_dim,dtype\nq,4096,64,bf16\nk,1,128,\n```",
        json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
        "\r\n\r\n".join(map(json.dumps, RECORDS)),
        '{"Layer": "q", "M": 4096, "Head Dim": 64, "dtype": "bf16"}\n// decode\n{"m": 1, "head-dim": 128},',
        "\n".join(json.dumps({"kernel": "toy", "problem": record, "time_us": 1}) for record in RECORDS),
        ",m,head_dim,dtype\n0,4096,64,bf16\n1,1,128,\n",
        "| m | head_dim | dtype |\n| --: | :-: | --- |\n| 4,096 | 64 | bf16 |\n| 1 | 128 | |\n",
        "Shapes\n   m  head_dim  dtype\n----  --------  -----\n4096        64   bf16\n   1       128\n",
        'm;head_dim;dtype;note\n4096;64;bf16;"two\nlines, "\n1;128;;"last"',
        "Shapes, M, head_dim, dtype\n" + CLEAN,
        "[draft] shapes\n" + CLEAN,
        "[2026] shapes\n" + CLEAN,
        "{Llama 3} shapes\n" + CLEAN,
        "Validator shapes\n" + CLEAN,
        "My shapes\n\n" + json.dumps(RECORDS, indent=2),
        "[draft] shapes\n" + "\n".join(map(json.dumps, RECORDS)),
        "layer,m,head_dim,dtype\n[0],4096,64,bf16\n{k},1,128,\n",
        "#,m,head_dim,dtype\n1,4096,64,bf16\n2,1,128,\n",
        "name,m,head_dim,dtype\n#1 q,4096,64,bf16\n# old,2,2,\n#2 k,1,128,\n",
        "m,head_dim,dtype,layer\n4096,64,bf16,0\n1,128,,1\n",
        pytest.param(gzip.compress(CLEAN.encode()), id="gzip"),
    ],
)
def test_files_as_people_save_them_give_the_same_problems(read, content):
    assert read(content) == [{"m": "4096", "head_dim": "64", "dtype": "bf16"}, {"m": "1", "head_dim": "128"}]


@pytest.mark.parametrize("content", [b"", b"1,2\n", b"m,dtyp\n1,a\n", b"PK\x03\x04\x14\x00\x06\x00"])
def test_an_error_calls_standard_input_by_that_name(content, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    with pytest.raises(InvalidInput, match=r"^standard input"):
        ProblemFile(Path("-"), KERNEL.name).problems(KERNEL)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no problems"),
        ("1,2\n3,4\n", "no header row"),
        ("m,dtyp\n1,a\n", "line 1: unknown column 'dtyp'. Did you mean 'dtype'?"),
        ("m,M\n1,2\n", "line 1: the column 'm' is there twice"),
        ("m,head_dim\n\n8,192,64\n", "line 3: '64' stands in a column with no name"),
        ("m,head_dim,note\n4,096,64\n", "line 2: head_dim is 096, like the end of a number"),
        ("m,head_dim,notes\n14,336,512\n", "line 2: notes is 512, as if 14,336 were one number"),
        ("m,head_dim\n1,2\n\nm,head_dim,dtype\n3,4,bf16\n", "line 2: these numbers stand above the header on line 4"),
        ('m,note\n1,a\n2,"wide\n3,b\n', 'line 3: a " is never closed'),
        ("m;head_dim\n2,000;64\n", "line 2: m is 2,000, which could be 2 or 2000"),
        ('{"m": 1}\n{"m": \n', "line 2: not valid JSON"),
        ('[\n{"m": 1},\n{"m": [1, 2]}\n]', "line 3: 'm' must be one"),
        ('[{"m": 1},', "ends before"),
        ('Shapes\n{"m": 1}\n{"m": \n', "line 3: not valid JSON"),
        ('"m": 1}\n{"m": 2}', "no header row"),
        ('{m: 1}\n{"m": 2}', "line 1: not valid JSON"),
        ('{"m": 1}\n{"m": 1, "M": 2}', "line 2: 'm' is given twice"),
        ('{"kernel": "other", "problem": {"m": 1}}', "holds no problems but those skipped"),
        (
            "Validator,PT_VERSION,2.9\nGemmTunableOp_Half_TN,tn_4096_7",
            "line 2: 'GemmTunableOp_Half_TN,tn_4096_7' is no",
        ),
        ("GemmTunableOp_Half_TN,nn_1_2_3", "line 1: 'GemmTunableOp_Half_TN,nn_1_2_3' is no TunableOp row"),
        (b"PK\x03\x04\x14\x00\x06\x00", "not a text file"),
        pytest.param(b"m\n" + b"1\n" * 2**23, "larger than 16 MiB", id="huge"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(read, content, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        "name,m,head_dim\nq,16,64\ntotal_proj,32,64\nTotal,48,128",
        "layer;m;head_dim\nq;16;64\nk;32;64\nGRAND TOTAL:;#REF!;",
        "name,m,head_dim\nq,16,64\nk,32,64\n**Average**,24.0,64",
        ",m,head_dim\n0,16,64\n1,32,64\nsum,48,128",
        "m,head_dim\n16,64\n32,64\nTotal,128",
        "m,head_dim,note\n16,64,total of two\n32,64,\n48,128,",
        '\n{"m": 16, "head_dim": 64}\n{"m": 32, "head_dim": 64}\n{"name": "Subtotal", "m": 48, "head_dim": 128}',
    ],
)
def test_a_row_of_totals_is_skipped_with_its_line(tmp_path, content):
    (tmp_path / "f").write_text(content)
    file = ProblemFile(tmp_path / "f", KERNEL.name)
    assert [int(problem["m"]) for _, problem in file.problems(KERNEL)] == [16, 32]
    assert file.skipped == {4: "a row of totals or averages is no problem"}


@pytest.mark.parametrize(
    "content", ["m\n1\n2\n3", "m,head_dim\n1,4\n2,8\n3,12", "m,head_dim,dtype\n1,8,bf16\n2,8,bf16\n3,16,bf16"]
)
def test_a_sweep_that_happens_to_add_up_is_kept(read, content):
    assert len(read(content)) == 3


def test_a_spreadsheets_error_is_not_dropped_as_a_comment(read):
    assert read("m\n#N/A\n# note\n#DIV/0!\n####") == [{"m": "#N/A"}, {"m": "#DIV/0!"}, {"m": "####"}]


@given(st.lists(st.dictionaries(st.text(), st.text() | st.integers())))
def test_json_lines_and_arrays_hold_the_same_records(records):
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    assert list(json_records("\n".join(lines))) == list(enumerate(records, 1))
    assert [record for _, record in json_records(json.dumps(records, indent=1))] == records
