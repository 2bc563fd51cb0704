"""`--problems` with a snapshot and with the CSV export."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from support.cases.stored import result_for

from warptune import InvalidInput, KernelInfo
from warptune.cli._export_formats import results_as_csv
from warptune.cli._problems.files import ProblemFile
from warptune.kernels.core.problems import parse_problem, problem_fields
from warptune.records import Answer
from warptune.runtime.lookup.resolver import registry
from warptune.runtime.lookup.snapshot_file import Choice, Snapshot, write_snapshot

RELEASES = Path(__file__).parents[1] / "releases"
GIVEN = [
    ("matmul", {"m": 1, "n": 128256, "k": 4096, "bias": True}),
    ("attention", {"batch": 2, "heads": 8, "q_len": 1, "kv_len": 2048, "head_dim": 64, "softcap": 30.5}),
    ("scaled_matmul", {"m": 16, "n": 1536, "k": 512, "format": "int4", "group_size": 64}),
]
PROBLEMS = [(kernel, problem_fields(parse_problem(registry().get(kernel), fields))) for kernel, fields in GIVEN]
DECORATED = "triton:softmax", {"n": 5}
EXPORT = results_as_csv(
    [result_for(problem, {"block": 1}, kernel=kernel) for kernel, problem in (*PROBLEMS, DECORATED)]
)


def without_nulls(problems):
    return [(kernel, {name: value for name, value in each.items() if value is not None}) for kernel, each in problems]


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        (tmp_path / "f").write_text(content, encoding)
        file = ProblemFile(tmp_path / "f", None)
        schemas = {name: registry().get(name).Problem.model_json_schema() for name in file.kernels()}
        infos = [KernelInfo(name=name, problem_schema=schema) for name, schema in schemas.items()]
        found = [(info.name, problem) for info in infos for _, problem in file.problems(info)]
        return without_nulls(found), list(file.skipped)

    return read


def saved(change=str, order=list, **dialect):
    text = io.StringIO()
    header, *rows = csv.reader(io.StringIO(EXPORT))
    csv.writer(text, **dialect).writerows(map(order, [header, *([change(cell) for cell in row] for row in rows)]))
    return text.getvalue()


def in_german(cell):
    if cell.isdigit():
        return f"{int(cell):,}".replace(",", ".")
    return {"true": "WAHR", "false": "FALSCH"}.get(cell, cell.replace(".", ","))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (EXPORT, "utf-8"),
        (saved(lambda cell: cell.upper() if cell in ("true", "false") else cell), "utf-8-sig"),
        (saved(in_german, delimiter=";"), "cp1252"),
        (saved(lambda cell: f"{int(cell):,}" if cell.isdigit() else cell, quoting=csv.QUOTE_ALL), "utf-8"),
        (saved(lambda cell: f"{cell}.0" if cell.isdigit() else cell or "NA", lambda row: ["", *row]), "utf-8"),
        (saved(order=reversed, delimiter="\t"), "utf-16"),
    ],
    ids=["as written", "Excel", "German", "grouped digits", "a data frame", "columns moved"],
)
def test_the_export_as_a_spreadsheet_saves_it(read, text, encoding):
    assert read(text, encoding) == (without_nulls(PROBLEMS), [5])


def test_an_export_with_a_title_a_total_and_another_export_below(read):
    first, second = (results_as_csv([result_for(each, {}, kernel=kernel)]) for kernel, each in PROBLEMS[:2])
    assert read(f"sep=,\nWinners\n\n{first}Total,,17\n,,\n{second}") == (without_nulls(PROBLEMS[:2]), [6])


def test_a_snapshot_gives_its_answers_and_its_choices(read, tmp_path):
    answers = [Answer(kernel=k, problem=p, device="d", config={}, match="default") for k, p in (PROBLEMS[0], DECORATED)]
    kernel, problem = PROBLEMS[1]
    choice = Choice(kernel=kernel, problem=problem, device="d", setting="eager", ours=False, reason='"answers": [')
    write_snapshot(file := tmp_path / "pins.json", Snapshot(answers, [], [choice]))
    assert read(text := file.read_text()) == (without_nulls(PROBLEMS[:2]), [3])
    assert read(json.dumps(json.loads(text), indent=2), "utf-16")[0] == without_nulls(PROBLEMS[:2])


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_each_releases_snapshot(read, release):
    text = (RELEASES / release / "snapshot.json").read_text()
    entries = [each for part in ("answers", "choices") for each in json.loads(text).get(part, ())]
    assert read(text)[0] == without_nulls((each["kernel"], each["problem"]) for each in entries)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"warptune_snapshot": 3, "answers": []}', "line 1: the snapshot has version 3"),
        ('{"warptune_snapshot": 2}', "no list of answers"),
        ('{"warptune_snapshot": 2, "answers": [\n], "wrong_configs": []}', "holds no problems"),
        ('{"warptune_snapshot": 2, "answers": [\n{"kernel": "matmul", "problem": {"m": 1}},\n', "not valid JSON"),
        ("kernel,problem.m\nmatmul,4,096\n", "line 2: it has more cells"),
        ("kernel;problem.m\nmatmul;4.000\n", "line 2: m is 4.000, which could be 4 or 4000"),
        ("kernel,problem.m,problem.m\nmatmul,1,2\n", "is there twice"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(read, text, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        read(text)


def test_a_client_without_torch_reads_both(remote, tmp_path):
    (tmp_path / "results.csv").write_text("kernel;problem.m;problem.n;problem.k;problem.bias\nmatmul;16;32;32;WAHR\n")
    for file in "results.csv", RELEASES / "0.1.0/snapshot.json":
        first, *_ = remote.json("tune", "--problems", file, "--dry-run")["problems"]["matmul"]
        assert (first["m"], first["k"]) == (16, 32)
