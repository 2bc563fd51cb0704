"""Cards that are not listed, and the options that every build gets."""

from types import SimpleNamespace

import pytest
import torch
import triton
from support.services.child import child_python

from warptune import Device, InvalidInput
from warptune.kernels.core import launching
from warptune.kernels.core.coverage import covering_configs
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import KIB, TARGETS, nominal_device, target_of
from warptune.kernels.core.tensors import as_tuple, without_data
from warptune.tuner.compile import assembly_of, dry_run

CUBE = {"m": 1024, "n": 1024, "k": 1024}
HEADS = {"batch": 1, "heads": 8, "kv_heads": 2, "q_len": 1024, "kv_len": 1024, "head_dim": 64}


def card(target, **fields):
    return Device(name="some card", target=target, sm_count=48, **fields)


def space_of(name, fields, device):
    kernel = Registry([]).get(name)
    return Space(kernel, parse_problem(kernel, fields), device)


@pytest.mark.parametrize(
    ("name", "like"),
    [("sm_87", "sm_86"), ("sm_110", "sm_100"), ("sm_121", "sm_120"), ("gfx1151", "gfx1100"), ("gfx1200", "gfx1201")],
)
def test_an_unlisted_card_has_its_familys_features_and_its_own_limit(name, like):
    told, old_record = target_of(card(name, shared_bytes=77 * KIB)), target_of(card(name))
    assert (told.name, told.shared_bytes, told.features) == (name, 77 * KIB, TARGETS[like].features)
    assert old_record.shared_bytes == TARGETS[like].shared_bytes


def test_a_card_with_no_family_has_no_features():
    assert [target_of(card(name)).features for name in ("sm_75", "gfx906", "gfx1030")] == [frozenset()] * 3
    assert target_of(card("sm_75", shared_bytes=64 * KIB)).shared_bytes == 64 * KIB
    with pytest.raises(InvalidInput, match="unknown target"):
        target_of(card("gfx12zz"))


def test_a_record_cannot_change_a_listed_targets_limit():
    assert target_of(card("sm_90", shared_bytes=2**20)) is TARGETS["sm_90"]


def test_a_card_is_asked_for_its_limit_and_an_amd_card_for_its_model(monkeypatch, tmp_path):
    shared = {"name": "card", "multi_processor_count": 4, "total_memory": 2**30, "shared_memory_per_block": 65536}
    nvidia = SimpleNamespace(**shared, major=12, minor=1, shared_memory_per_block_optin=101376)
    amd = SimpleNamespace(**shared, gcnArchName="gfx1200:xnack-", pci_domain_id=0, pci_bus_id=0xC3, pci_device_id=0)
    for function, model in ("0", "0x7590\n"), ("1", "0xab40\n"):
        (folder := tmp_path / f"0000:c3:00.{function}").mkdir()
        (folder / "device").write_text(model)
    monkeypatch.setattr(launching, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_properties", [nvidia, amd].__getitem__)
    found = [launching.gpu_device.__wrapped__(0)]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    found.append(launching.gpu_device.__wrapped__(1))
    expected = [("sm_121", 101376, None), ("gfx1200", 65536, 0x7590)]
    assert [(each.target, each.shared_bytes, each.pci_id) for each in found] == expected


@pytest.mark.gpu
def test_a_real_card_tells_the_limit_of_its_target():
    with child_python() as run:
        device = run(launching.gpu_device, 0)
    assert device.shared_bytes == target_of(device).shared_bytes


@pytest.mark.compiles
@pytest.mark.matrix(keep="scaled_matmul-(sm_121|gfx1200)")
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("sm_87", "mma.sync"),
        ("sm_121", "mma.sync"),
        ("gfx1151", "v_wmma"),
        ("gfx1200", "v_wmma"),
    ],
)
@pytest.mark.parametrize("name", ["matmul", "scaled_matmul", "attention"])
def test_the_default_builds_for_an_unlisted_card(name, target, instruction):
    space = space_of(name, HEADS if name == "attention" else CUBE, card(target))
    binaries = dry_run(space.kernel, space.problem, space.default(), space.device)
    assert any(instruction in assembly_of(binary) for binary in binaries)


@pytest.mark.compiles
@pytest.mark.parametrize("target", ["sm_90", "sm_100", "gfx942"])
def test_every_launch_asks_for_fused_multiply_add(monkeypatch, target):
    asked = {}

    def note(function, *arguments, **options):
        asked[function.__name__] = options.get("enable_fp_fusion")

    monkeypatch.setattr(triton.JITFunction, "run", note)
    problems = [
        ("matmul", CUBE),
        ("matmul", CUBE | {"m": 1}),
        ("matmul", CUBE | {"k": 1032}),
        ("scaled_matmul", CUBE),
        ("scaled_matmul", CUBE | {"format": "nvfp4"}),
        ("attention", HEADS),
        ("attention", HEADS | {"q_len": 1}),
    ]
    for name, fields in problems:
        space = space_of(name, fields, nominal_device(target))
        kernel, problem = space.kernel, space.problem
        inputs, output = without_data(kernel, problem)
        for config in [space.default(), *covering_configs(space, every_value=False)]:
            with launching.standing_in_for(space.device):
                kernel.launch(problem, config, output, *as_tuple(kernel.prepare(problem, config, *inputs)))
    assert len(asked) >= 5
    assert asked == dict.fromkeys(asked, True)
