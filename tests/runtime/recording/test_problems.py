"""`warptune record` on a PyTorch program, against what the same work launches under `accelerate`."""

import sys
from collections import Counter

import pytest
import torch
from support.cases import pytorch_program
from support.cases.accelerated import problems_launched
from support.services.child import child_python
from support.services.command import Command

from warptune._recordings import read_manifest


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    program = sys.executable, "-P", pytorch_program.__file__, "results.pt"
    printed = Command(folder, env={"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"})(
        "record", "--out=recording", "--", *program
    )
    assert "Not recorded: Plain: it runs under torch.compile" in printed.stderr
    return folder


@pytest.fixture(scope="module")
def run():
    with child_python(WARPTUNE_ROUTING="always", TRITON_INTERPRET="1", OMP_NUM_THREADS="1") as child:
        yield child


@pytest.fixture(scope="module")
def recorded(folder):
    problems = read_manifest(folder / "recording").problems
    return Counter({(name, *each.problem.items()): each.count for name in problems for each in problems[name]})


def is_of_plain(key):
    return 40 in dict(key[1:]).values()


def test_it_has_what_accelerated_models_launch_and_as_often(recorded, run):
    launched = sum((run(problems_launched, family) for family in pytorch_program.FAMILIES), Counter())
    kernels = {"matmul", "grouped_matmul", "rotary", "attention", "attention_backward", "rms_norm", "rms_norm_backward"}
    assert {key[0] for key in launched} == kernels
    assert {key: count for key, count in recorded.items() if not is_of_plain(key)} == launched


def test_a_backward_problem_counts_with_its_pass_and_a_forked_childs_calls_count_once(recorded):
    found = {
        tuple(dict(key[1:])[name] for name in ("layout", *"mnk")): count
        for key, count in recorded.items()
        if is_of_plain(key)
    }
    forward = {("nt", 6, 40, 24): 6, ("nt", 6, 8, 40): 6}
    assert found == forward | {("nn", 6, 40, 8): 3, ("tn", 8, 40, 6): 3, ("tn", 40, 24, 6): 3}


def test_the_programs_results_are_the_same_bit_for_bit(folder, run):
    run(pytorch_program.main, folder / "expected.pt")
    found, expected = (torch.load(folder / name) for name in ("results.pt", "expected.pt"))
    assert found.pop("texts") == expected.pop("texts")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
