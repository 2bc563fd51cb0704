"""Verification of large outputs on a real GPU."""

from contextlib import closing

import pytest
from support.cases.verify_gpu import check_masked_product
from support.services.gpu_child import GpuChild

pytestmark = pytest.mark.gpu


def test_one_wrong_element_in_a_few_launches_is_caught_beside_masks_and_large_rows():
    with closing(GpuChild()) as child:
        for shape in (256, 256), (8192, 8192), (4, 32, 4096, 128):
            tolerance_s, launches_s = child.call(60, check_masked_product, shape)
            print(f"{shape}: {tolerance_s:.3f} s for the tolerance, {launches_s:.3f} s for the launches")
