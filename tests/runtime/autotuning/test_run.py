"""`warptune run`, and how processes share their winners."""

import json
import signal
import sys
from pathlib import Path

from support.cases.stored import result_for
from support.services.command import Command, finish

from warptune.service.operations import Operations

PROGRAM = Path(__file__).parents[2] / "support/cases/unmodified_program.py"


def test_processes_that_miss_together_agree_and_a_later_child_times_nothing(server, tmp_path):
    warptune = Command(tmp_path, env={"TRITON_INTERPRET": "1", "WARPTUNE_TIMEOUT": "60"})
    run = ("run", "--server", server.url, "--")
    rivals = [warptune.start(*run, sys.executable, PROGRAM, block) for block in (32, 128)]
    assert [rival.stdout.readline() for rival in rivals] == ["missed\n"] * 2
    first, second = (json.loads(finish(rival, input="\n").stdout) for rival in rivals)
    assert first == {"x": [2], "chosen": [32, 32], "timed": 6}
    assert second == {"x": [2], "chosen": [32, 32], "timed": 3}
    child = warptune(*run, "sh", "-c", '"$@"; exit', "sh", sys.executable, PROGRAM, 64)
    assert json.loads(child.stdout) == {"x": [2], "chosen": [32, 32], "timed": 0}
    results = server.client.results(kernel="triton:unmodified_program.increment", winners=True)
    assert [result.problem["mode"] for result in results] == ['[1,"a",null]', True]


def test_only_an_import_replaces_the_first_result(tmp_path):
    def result(day):
        return result_for({"n": 1}, {"BLOCK": day}, kernel="triton:a.b", fingerprint="autotune-1:f", day=day)

    with Operations(f"sqlite:///{tmp_path}/a.db") as operations:
        assert operations.publish(result(1)).serving
        assert "only an import" in operations.publish(result(2)).note
        assert operations.best("triton:a.b", {"n": 1}, device="Test Card").config == {"BLOCK": 1}
        assert operations.publish(result(3), imported=True).serving


def test_a_program_keeps_its_sitecustomize_options_and_status_and_gains_no_imports(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'theirs'")
    program = """
import sitecustomize, sys
print(sitecustomize.mark, *sys.argv[1:], *{"torch", "triton", "warptune"} & set(sys.modules))
import triton
print(*{"torch", "warptune"} & set(sys.modules))
sys.exit(7)
"""
    warptune = Command(tmp_path, env={"PYTHONPATH": str(tmp_path)})
    done = warptune("run", sys.executable, "-c", program, "--db", "-h", status=7)
    assert (done.stdout, done.stderr) == ("theirs --db -h\n\n", "")


def test_with_no_gpu_a_program_is_told_of_the_interpreter(tmp_path):
    example = Path(__file__).parents[3] / "examples/autotune_softmax.py"
    python = Command(tmp_path, program=[sys.executable], env={"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "-1"})
    assert "set TRITON_INTERPRET=1" in python.start(example).communicate()[1]


def test_signals_reach_the_program(tmp_path):
    process = Command(tmp_path).start("run", "--", "sh", "-c", "echo ready; exec sleep 200")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGPIPE)  # Python ignores it, and the program must not.
    finish(process, -signal.SIGPIPE)


def test_bad_input_is_refused_before_the_program_starts(tmp_path):
    warptune = Command(tmp_path)
    assert "cannot run 'no-such-program'" in warptune("run", "--", "no-such-program", status=2).stderr
    assert "must start with http" in warptune("run", "--server", "tuner", "--", "true", status=2).stderr
    assert "KERNEL:ARGUMENT" in warptune("run", "--scratch", "workspace", "--", "true", status=2).stderr


def test_scratch_arguments_reach_the_program_and_add_to_an_outer_runs(tmp_path):
    warptune = Command(tmp_path, env={"WARPTUNE_SCRATCH": "a:b"})
    done = warptune("run", "--scratch", "c:d", "--scratch", "triton:m.e:f", "--", "printenv", "WARPTUNE_SCRATCH")
    assert done.stdout == "a:b c:d triton:m.e:f\n"
