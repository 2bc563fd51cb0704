"""What the command prints and writes, given records."""

import csv
import io
import re

from hypothesis import given
from hypothesis import strategies as st

from warptune import Job, Progress, Result, Trial
from warptune.cli._export_formats import RecordedSpace, space_paths
from warptune.cli._jobs.report import show_failures, show_job
from warptune.cli._output import Output


def failure(number, status, detail):
    return Trial(problem={}, config={"b": number}, status=status, detail=detail, command=f"warptune launch {number}")


def test_text_is_neither_markup_nor_an_escape_sequence(capsys):
    out = Output(as_json=False)
    out.table(["[b]"], [["[/x] :smile: \x1b[2J"]])
    out.line("[red]\x07")
    assert capsys.readouterr().out == "[b]\n[/x] :smile: \\x1b[2J\n[red]\\x07\n"


def test_a_job_shows_rates_ratios_to_the_fastest_baseline_and_their_geometric_mean(capsys):
    when, problems = "2026-01-01T00:00:00Z", [{"m": m, "n": 8} for m in (1, 2, 3)]
    provenance = {"device": {"name": "G", "target": "sm_90", "sm_count": 1}, "triton": "3", "fingerprint": "f"}
    common = {"kernel": "k", "device": "G", "config": {"b": 1}, "provenance": provenance | {"measured_at": when}}
    results = [
        Result(problem=problem, time_us=us, baselines={"slow": 900, "fast": 80}, flops=1e9, bytes_moved=1e6, **common)
        for problem, us in zip(problems, (10, 160), strict=False)
    ]
    progress = [Progress(problem=p, state="failed" if p["m"] == 3 else "succeeded", trials=5) for p in problems]
    lists = {"problems": problems, "progress": progress, "results": results}
    show_job(Output(as_json=False), Job(id=1, mode="tune", state="failed", created_at=when, **common, **lists))
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line] == [
        "Job 1: tune k on G: failed",
        "Every problem: n=8",
        "problem time TFLOP/s GB/s ratio baseline trials config",
        "m=1 10.0 µs 100 100 8.00× fast 5 b=1",
        "m=2 160 µs 6.25 6.25 0.50× fast 5 b=1",
        "m=3 – – – – – 5 failed",
        "Geometric mean of 2 ratios, the baseline's time over ours: 2.000×. Worst: 0.50× at m=2",
    ]


def test_many_failures_are_summed_up_by_kind_with_wrong_answers_first(capsys):
    failures = [failure(n, "out_of_resources", f"needs {n * 1000} bytes") for n in range(30)]
    show_failures(Output(as_json=False), [*failures, failure(99, "wrong", "off by 3")], see_all="warptune jobs 7")
    shown = capsys.readouterr().out
    assert "31 failed trials: 30 out_of_resources, 1 wrong" in shown
    assert re.findall(r"warptune launch (\d+)", shown) == ["99", "0"]
    assert "(and 29 like it)" in shown
    assert "warptune jobs 7" in shown


def test_spaces_with_the_same_sizes_get_files_of_their_own_inside_the_folder():
    spaces = [
        RecordedSpace("matmul", "H100", {"m": 1, "n": 2, "k": 3, "bias": False}),
        RecordedSpace("matmul", "H100", {"m": 4, "n": 2, "k": 3, "bias": False}),
        RecordedSpace("matmul", "../x", {"m": 4, "n": 2, "k": 3, "bias": True}),
        RecordedSpace("matmul", "..:x", {"m": 4, "n": 2, "k": 3, "bias": True}),
    ]
    assert list(map(str, space_paths(spaces))) == [
        "matmul_1x2x3.csv.gz",
        "H100_bias=false/matmul_4x2x3.csv.gz",
        "_._x_bias=true/matmul_4x2x3.csv.gz",
        "_._x_bias=true_2/matmul_4x2x3.csv.gz",
    ]


@given(st.text('=+-@;,"\t\r\n a1'), st.sampled_from(",;\t"))
def test_no_cell_starts_a_formula_whatever_the_spreadsheet_splits_on(text, delimiter):
    trial = Trial(problem={}, config={text: text}, status="ok")
    written = RecordedSpace("k", "d", {}, {"": trial}).as_csv()
    for row in csv.reader(io.StringIO(written), delimiter=delimiter):
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row)
