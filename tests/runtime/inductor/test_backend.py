"""`torch.compile(backend="warptune")` gives eager PyTorch's results on our kernels, in the interpreter and on a GPU."""

import pytest
from support.cases import compiled, compiled_models
from support.services.child import child_python


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, tmp_path_factory):
    environment = {
        "WARPTUNE_ROUTING": "always",
        "TRITON_INTERPRET": str(int(request.param == "cpu")),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("inductor")),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    with child_python(**environment) as child:
        yield lambda case, *arguments: child(case, *arguments, request.param)


@pytest.mark.parametrize("has_holes", [False, True])
def test_decoding_with_a_static_cache(run, has_holes):
    run(compiled_models.decoding, has_holes)


@pytest.mark.parametrize("family", compiled_models.FAMILIES)
def test_a_padded_batch_has_the_stock_logits_and_gradients(run, family):
    run(compiled_models.a_family, family, True, True)


@pytest.mark.matrix(keep="llama")
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3", "bert"])
def test_a_whole_batch_has_them_with_our_attention(run, family):
    run(compiled_models.a_family, family, True, False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", compiled_models.FAMILIES[1:])
def test_inference_has_the_stock_logits(run, family):
    run(compiled_models.a_family, family, False, False)


@pytest.mark.parametrize(
    "case",
    [
        compiled_models.prefill_at_dynamic_lengths,
        compiled_models.a_growing_cache_is_looked_up_once,
        pytest.param(compiled_models.the_real_smollm2, marks=pytest.mark.exhaustive),
        *compiled.CASES,
    ],
)
def test_in_use(run, case):
    run(case)


@pytest.mark.parametrize("run", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_inductors_kernels_overlap_ours_and_wait_first(run):
    run(compiled.inductors_kernels_overlap_ours_and_wait_first)
