"""Accelerated models give the stock ones' logits and gradients, in the interpreter and on a GPU."""

import pytest
from support.cases import accelerated, accelerated_use
from support.services.child import child_python

ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(scope="module", params=["cpu", ON_GPU])
def run(request):
    interpret = str(int(request.param == "cpu"))
    with child_python(WARPTUNE_ROUTING="always", HF_HUB_OFFLINE="1", TRITON_INTERPRET=interpret) as child:
        yield lambda case, *arguments: child(case, *arguments, request.param)


@pytest.mark.parametrize("family", accelerated.FAMILIES)
def test_the_logits_are_the_stock_models(run, family):
    run(accelerated.same_logits, family)


@pytest.mark.parametrize("family", accelerated.FAMILIES)
def test_the_gradients_are_the_stock_models(run, family):
    run(accelerated.same_gradients, family, ["left", "right"] if family == "llama" else ["left"])


@pytest.mark.parametrize("run", [ON_GPU], indirect=True)
def test_a_wider_llama_in_bfloat16(run):
    run(accelerated.a_wider_llama_in_bfloat16)


@pytest.mark.parametrize("run", ["cpu"], indirect=True)
def test_the_first_two_layers_of_smollm2(run):
    run(accelerated.the_real_smollm2)


@pytest.mark.parametrize("case", accelerated_use.CASES)
def test_in_use(run, case):
    run(case)
