"""Boxes that are set at launch: a build that is not as expected is refused, and no other kernel is touched."""

import copy
from types import SimpleNamespace

import pytest
import torch
import triton
from support.cases.matmul_builds import built, space_of
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.runtime import OutOfResources, driver

from warptune.kernels.common.boxes import jit_with_boxes
from warptune.kernels.common.compat import reinterpret_shared, tma_load
from warptune.kernels.common.tma import atom_descriptor, swizzled_descriptor
from warptune.kernels.core.targets import nominal_device, target_of
from warptune.tuner.compile import _compiling_for
from warptune.tuner.process.child import Failure

pytestmark = pytest.mark.compiles
MATRIX = torch.empty(64, 64, dtype=torch.bfloat16), [64, 64], [64, 1]


def load_a_box(matrix, m, BARRIER_ATOM: gl.constexpr, BOXES: gl.constexpr):
    atoms = gl.allocate_shared_memory(matrix.dtype, [8] + matrix.block_type.shape, matrix.layout)  # noqa: RUF005
    WORDS: gl.constexpr = matrix.block_type.nbytes // 8
    barriers = reinterpret_shared(atoms.index(BARRIER_ATOM), gl.int64, [WORDS, 1], mbarrier.MBarrierLayout())
    mbarrier.init(barriers.index(0), count=1)
    tma_load(matrix, [m, 0], barriers.index(0), atoms.index(2))


def box_of(kernel, descriptor, barrier_atom=0):
    with _compiling_for(target_of(nominal_device("sm_90"))):
        binary = kernel[(1,)](descriptor, 0, barrier_atom, (24,))
    return binary.metadata.tensordesc_meta[0]["block_size"]


def test_a_box_takes_its_rows_from_the_launch():
    assert box_of(jit_with_boxes(load_a_box), atom_descriptor(128, *MATRIX, [])) == [24, 64]


@pytest.fixture
def siblings(monkeypatch):
    """Two boxes of one real build, and then a driver whose launchers give their box."""
    kernel, descriptor = jit_with_boxes(load_a_box), atom_descriptor(128, *MATRIX, [])
    with _compiling_for(target_of(nominal_device("sm_90"))):
        binaries = [kernel[(1,)](descriptor, 0, 0, (rows,)) for rows in (24, 40)]
    card = SimpleNamespace(threads=1024, loads=[], get_current_device=lambda: 0)
    card.get_current_target = lambda: binaries[0].metadata.target
    card.launcher_cls = lambda source, metadata: lambda: metadata.tensordesc_meta[0]["block_size"]
    card.utils = SimpleNamespace(load_binary=lambda *given: card.loads.append(given) or (1, 2, 32, 0, card.threads))
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda device: 2**20)
    monkeypatch.setattr(driver, "_active", card)
    yield card, *binaries
    binaries[0]._build.module = None  # Or newer Tritons would ask the real driver to unload it.


def test_a_build_is_loaded_once_and_each_launcher_has_its_own_box(siblings):
    card, first, second = siblings
    assert (first.run(), second.run(), copy.copy(first).run()) == ([24, 64], [40, 64], [24, 64])
    assert len(card.loads) == 1


def test_a_launcher_that_cannot_be_made_is_not_replaced_by_the_builds(siblings):
    card, first, second = siblings
    first.run()
    del card.launcher_cls
    with pytest.raises(AttributeError):
        second.run()


def test_a_build_that_the_gpu_refuses_is_refused_each_time(siblings):
    card, first, second = siblings
    card.threads = 32
    for binary in first, first, second:
        with pytest.raises(OutOfResources, match="threads"):
            binary.run()


def test_stages_that_do_not_start_shared_memory_fail_the_build():
    with pytest.raises(Failure, match="not at the start of shared memory"):
        box_of(jit_with_boxes(load_a_box), atom_descriptor(128, *MATRIX, []), barrier_atom=1)


def test_a_box_that_is_not_one_atom_fails_the_build():
    with pytest.raises(Failure, match=r"box is \[16, 64\]"):
        box_of(jit_with_boxes(load_a_box), swizzled_descriptor(128, *MATRIX, [16, 64]))


def test_another_kernel_with_the_same_source_is_left_alone():
    compilers = triton.compile, triton.compiler.compile
    built(space_of("sm_90"), {"implementation": "hopper", "swap": False, "block_m": 64, "block_n": 8, "consumers": 1})
    descriptor = atom_descriptor(128, *MATRIX, [])
    box_of(jit_with_boxes(load_a_box), descriptor)
    assert box_of(gluon.jit(load_a_box), descriptor) == [8, 64]
    assert (triton.compile, triton.compiler.compile) == compilers
