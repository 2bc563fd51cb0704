"""Which problems go to our kernels, and that a snapshot pins it."""

from datetime import UTC, datetime

import pytest
import triton
from support.cases.stored import result_for

from warptune import InvalidInput
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import parse_problem, problem_fields
from warptune.kernels.core.space import Space
from warptune.records import Device, WrongConfig
from warptune.runtime import load_snapshot, save_snapshot
from warptune.runtime.lookup import resolver
from warptune.runtime.lookup.snapshot_file import Snapshot
from warptune.runtime.routing.rule import choose

H200 = Device(name="NVIDIA H200", target="sm_90", sm_count=132)
A100 = Device(name="NVIDIA A100", target="sm_80", sm_count=108)
LARGE = {"m": 2048, "n": 4096, "k": 4096}
GATED = LARGE | {"epilogue": "swiglu"}


@pytest.fixture(autouse=True)
def process():
    resolver._in_use.clear()
    yield
    resolver._in_use.clear()


def tuned(device, fields, time_us, **baselines):
    """From now on that result is all that is known."""
    kernel = resolver.registry().get("matmul")
    problem = parse_problem(kernel, fields)
    config = Space(kernel, problem, device).default()
    version = {"triton": triton.__version__, "fingerprint": fingerprint(kernel, problem, config)}
    result = result_for(problem_fields(problem), config, kernel="matmul", **version)
    result = result.model_copy(update={"device": device.name, "time_us": time_us, "baselines": baselines})
    answer = choose("matmul", fields, device, "eager")[1].model_copy(update={"result": result, "match": "exact"})
    resolver.use(resolver.Configs(Snapshot([answer], [])))


def is_ours(fields, device, setting):
    return choose("matmul", fields, device, setting)[0].ours


@pytest.mark.parametrize("setting", ["eager", "fused", "compiled"])
@pytest.mark.parametrize("device", [A100, H200.model_copy(update={"name": "NVIDIA H20"})])
def test_a_card_that_was_never_raced_runs_pytorch(device, setting):
    choice, _ = choose("matmul", GATED, device, setting)
    assert not choice.ours
    assert choice.reason == f"nothing has been tuned on {device.name}"


def test_untuned_on_a_raced_card_the_setting_decides():
    assert is_ours(GATED, H200, "fused")
    assert not is_ours(GATED | {"dtype": "float32"}, H200, "fused")
    assert not is_ours(LARGE, H200, "eager")
    assert is_ours(LARGE | {"m": 16}, H200, "compiled")
    assert not is_ours(LARGE | {"m": 16}, H200, "eager")


def test_a_result_counts_on_any_card_and_only_against_pytorch():
    tuned(A100, LARGE, 100, cuBLAS=102, DeepGEMM=90)
    assert is_ours(LARGE, A100, "eager")
    assert not is_ours(LARGE | {"m": 2560}, A100, "eager")  # Too small a gain to carry over.
    tuned(A100, LARGE, 100, cuBLAS=120)
    assert is_ours(LARGE | {"m": 2560}, A100, "eager")
    assert choose("matmul", LARGE | {"m": 8192}, A100, "eager")[0].reason == "it has not been tuned on NVIDIA A100"
    tuned(A100, LARGE, 100, cuBLAS=99)
    assert not is_ours(LARGE, A100, "eager")


def test_a_short_kernels_gain_counts_only_where_the_hosts_time_does_not():
    tuned(A100, LARGE, 10, cuBLAS=13)
    assert is_ours(LARGE, A100, "compiled")
    assert not is_ours(LARGE, A100, "eager")


def test_an_eager_program_is_compared_with_eager_code():
    tuned(A100, GATED, 100, **{"eager": 115, "torch.compile": 97})
    assert is_ours(GATED, A100, "fused")
    assert not is_ours(GATED, A100, "compiled")


def test_a_measured_loss_overrules_what_is_known_of_the_card():
    tuned(H200, GATED, 100, eager=80)
    assert not is_ours(GATED, H200, "fused")


def test_a_config_that_was_wrong_at_another_token_count_is_not_chosen():
    _, answer = choose("matmul", GATED, H200, "fused")
    found = {"kernel": "matmul", "device": H200.name, "target": "sm_90", "found_at": datetime.now(UTC)}
    wrong = WrongConfig(problem=answer.problem | {"m": 2040}, config=answer.config, fingerprint="", **found)
    resolver.use(resolver.Configs(Snapshot([], [wrong])))
    assert not is_ours(GATED, H200, "fused")


def test_a_snapshot_pins_choices_against_the_rule(tmp_path, monkeypatch):
    for asked, fields, device in (("always", LARGE, A100), ("never", GATED, H200)):
        monkeypatch.setenv("WARPTUNE_ROUTING", asked)
        choose("matmul", fields, device, "fused")
    monkeypatch.delenv("WARPTUNE_ROUTING")
    save_snapshot(first := tmp_path / "first.json")
    load_snapshot(first)
    assert is_ours(LARGE, A100, "fused")
    assert not is_ours(GATED, H200, "fused")
    save_snapshot(second := tmp_path / "second.json")
    assert second.read_text() == first.read_text()


def test_an_unknown_mode_is_named(monkeypatch):
    monkeypatch.setenv("WARPTUNE_ROUTING", "sometimes")
    with pytest.raises(InvalidInput, match="auto, always or never, not 'sometimes'"):
        is_ours(LARGE, A100, "eager")
