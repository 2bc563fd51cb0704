"""What the GPU tests of the backward pass run in a process of their own."""

import torch
from support.cases.attention_backward import case
from support.cases.attention_gpu import errors

from warptune.kernels.attention import reference as forward_reference
from warptune.kernels.attention.inputs import random_tensors
from warptune.kernels.attention_backward import reference
from warptune.kernels.attention_backward.inputs import inputs_after
from warptune.kernels.core.launching import gpu_device
from warptune.runtime import attention
from warptune.tuner.measure.verify import Expectation

# Under a causal mask a sequence's first few rows set the largest error, so one sequence's is left to chance.
MEASURED = {
    "causal": case(batch=8, heads=8, kv_heads=2, q_len=2048, kv_len=2048, head_dim=128, causal=True),
    "full float16": case(heads=8, q_len=512, kv_len=2048, head_dim=64, dtype="float16"),
    "head_dim 256": case(batch=8, heads=8, q_len=1024, kv_len=1024, head_dim=256, causal=True),
}
LOGIT_DEVIATIONS = 1, 3, 30
GPU = torch.device("cuda")


def errors_against_flash(each, config):
    """For each deviation and gradient, our largest and root-mean-square errors against float64, over flash's.

    Each backward pass follows its own forward pass, and float64 has an exact one.
    """
    space, ratios = each.space(gpu_device(0)), {}
    kernel, problem = space.kernel, space.problem
    torch.manual_seed(0)
    drawn = random_tensors(problem, GPU)
    for deviation in LOGIT_DEVIATIONS:
        inputs = inputs_after(problem, drawn._replace(q=drawn.q * (deviation / float(drawn.q.std()))))
        d_out, d_lse, forward = inputs
        out, lse = forward_reference.attention(problem, forward, torch.float64)
        exact = reference.gradients(problem, inputs._replace(forward=forward._replace(out=out, lse=lse)), torch.float64)
        flash = kernel.baselines(problem, d_out, d_lse, *forward)["sdpa flash"]()
        ours = kernel.output(problem, GPU)
        outputs = attention(*forward[2:5], causal=problem.causal, lse=True)
        kernel.launch(problem, config, ours, d_out, d_lse, *outputs, *forward[2:])
        for name, got, rival, wanted in zip("qkv", ours, flash, exact, strict=False):
            of_flash = errors(rival, wanted)
            assert of_flash[1] < 2**-4 * wanted.square().mean().sqrt(), "flash computes something else"
            ratios[deviation, name] = (errors(got, wanted) / of_flash).tolist()
    return ratios


def replay_with_new_offsets(each, config):
    """A deterministic problem's replays must also give the same bits."""
    space = each.space(gpu_device(0))
    kernel, problem = space.kernel, space.problem
    forward, outputs = random_tensors(problem, GPU), kernel.output(problem, GPU)
    for values in forward[2:5]:
        values.normal_()
    d_out, d_lse, captured = inputs_after(problem, forward)
    kernel.launch(problem, config, outputs, d_out, d_lse, *captured)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel.launch(problem, config, outputs, d_out, d_lse, *captured)
    tokens = forward.q.shape[2]
    for offsets in [0, 0, 0, 0, 0], [0, 1, 1, 130, tokens], [200, 264, 700, 701, tokens - 300]:
        forward.q_offsets.copy_(forward.kv_offsets.copy_(torch.tensor(offsets)))
        for held, value in zip(captured[:2], forward_reference.attention(problem, forward), strict=True):
            held.copy_(value)
        wanted, results = kernel.reference(problem, d_out, d_lse, *captured), []
        for _ in range(8):
            for out in outputs:
                out.fill_(torch.nan)
            graph.replay()
            results.append([out.clone() for out in outputs])
        for out, *expected in zip(outputs, wanted, kernel.tolerance(problem), strict=True):
            assert (mismatch := Expectation("out", out, *expected).mismatch(out)) is None, (offsets, mismatch)
        if problem.deterministic:
            torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)
