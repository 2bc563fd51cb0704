import pytest
from support.cases import recorded_calls
from support.services.child import child_python


@pytest.fixture(scope="module")
def run():
    with child_python(TRITON_INTERPRET="1") as running:
        yield running


@pytest.mark.parametrize(
    "case",
    [
        recorded_calls.a_rebuilt_call_computes_the_same,
        recorded_calls.what_cannot_be_recorded_has_its_reason_and_still_runs,
        recorded_calls.a_key_is_recorded_again_until_a_call_has_data,
    ],
)
def test_calls(run, tmp_path, case):
    run(case, tmp_path)


@pytest.mark.parametrize(
    "case",
    [
        recorded_calls.views_keep_their_layouts_and_indices_their_values,
        recorded_calls.floats_keep_their_distribution_and_not_their_values,
    ],
)
def test_tensors(run, case):
    run(case)
