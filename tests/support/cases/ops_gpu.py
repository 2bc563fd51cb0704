"""Checks of the tuned ops that need a GPU: replays, streams and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import torch
from support.cases.ops import all_ops, close, compiled, inputs_of_all_ops, random, thrice
from triton import knobs

from warptune.kernels import quantise
from warptune.runtime import attention, grouped_matmul, matmul, scaled_matmul, warmup
from warptune.runtime.ops import op
from warptune.runtime.ops.launch_recorder import diverted_launches

SPLIT = {"implementation": "portable", "split_k": 4}


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def launcher_calls(call):
    """What it returns, and the compiled kernels that went through Triton's own path."""

    def note(run, function, arguments, options):
        seen.append(run(function, *arguments, **options))
        return seen[-1]

    seen = []
    with diverted_launches(note):
        return call(), seen


def calls_on_new_tensors(device):
    x, weight, bias = random(device, 256, 1024), random(device, 512, 1024, deviation=0.1), random(device, 512)
    residual, experts = random(device, 256, 256), random(device, 3, 256, 1024, deviation=0.1).mT
    a, b = quantise(x, "fp8_block"), quantise(weight.T, "fp8_block", weights=True)
    offsets = torch.tensor([100, 100, 256], dtype=torch.int32, device=device)
    q, k, v = random(device, 1, 384, 8, 128).transpose(1, 2).split([4, 2, 2], 1)
    cache = random(device, 2, 1, 2, 4096, 128)
    return {
        "fused": lambda: matmul(x, weight.T, bias=bias, epilogue="swiglu", residual=residual),
        "one row": lambda: matmul(x[:1], weight.T),
        "few rows": lambda: matmul(x[:16], weight.T),
        "split": lambda: matmul(x[:16], weight.T, config=SPLIT),
        "rows off cache lines": lambda: matmul(x[:, 8:1008], weight.T[8:1008]),
        "scaled": lambda: scaled_matmul(a, b),
        "grouped": lambda: grouped_matmul(x, experts, offsets),
        "prefill": lambda: attention(q, k, v, causal=True, lse=True),
        "decode": lambda: attention(q[:, :, :1], *cache),
    }


def a_replay_gives_the_launchers_bits(device):
    recorded, fresh = calls_on_new_tensors(device), calls_on_new_tensors(device)
    for name, call in fresh.items():
        recorded[name]()
        recorded[name]()
        replayed, launched = launcher_calls(call)
        assert not launched, f"{name} was not replayed"
        op.forget_signatures()
        expected, launched = launcher_calls(call)
        assert launched
        same(replayed, expected)


def streams_do_not_share_counters(device):
    a, b = random(device, 16, 8192), random(device, 512, 8192, deviation=0.02).T
    close(expected := matmul(a, b, config=SPLIT), a.double() @ b.double())
    streams, found = [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # Both queues fill meanwhile, and then run side by side.
    for stream in streams * 50:
        with torch.cuda.stream(stream):
            found.append(matmul(a, b, config=SPLIT))
    torch.cuda.synchronize()
    same(found, [expected] * len(found))


def a_new_thread_can_replay(device):
    call = calls_on_new_tensors(device)["fused"]
    expected = thrice(call)
    with ThreadPoolExecutor(1) as thread:
        same(thread.submit(call).result(), expected)


def with_split(x, weight, *others):
    return *all_ops(x, weight, *others), matmul(x, weight.T, config=SPLIT | {"block_k": 32})


def a_cuda_graph_follows_its_inputs(device):
    x, _, _, offsets, *_ = inputs = inputs_of_all_ops(device, 40)
    for calls_before in (1, 3):
        op.forget_signatures()
        for _ in range(calls_before):
            with_split(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = with_split(*inputs)
        for first_end in (0, 33):
            x.normal_()
            offsets[0] = first_end
            graph.replay()
            same(found, with_split(*inputs))


def the_compilers_own_cuda_graphs_work(device):
    function = compiled(device, with_split, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):
            found = function(*(inputs := inputs_of_all_ops(device, 40)))
            same(found, with_split(*inputs))


def warmup_loads_what_the_first_call_runs(device):
    [answer] = warmup({"matmul": [{"m": 200, "n": 384, "k": 640, "dtype": "float16", "epilogue": "silu"}]})
    assert answer.device == torch.cuda.get_device_name()
    a, b, loaded = random(device, 200, 640), random(device, 384, 640, deviation=0.1).T, []

    def note(*given):
        loaded.append(given[2])

    knobs.runtime.kernel_load_start_hook.add(note)
    try:
        close(matmul(a, b, epilogue="silu"), torch.nn.functional.silu(a.double() @ b.double()))
    finally:
        knobs.runtime.kernel_load_start_hook.remove(note)
    assert loaded == []


CASES = [
    a_replay_gives_the_launchers_bits,
    streams_do_not_share_counters,
    a_new_thread_can_replay,
    a_cuda_graph_follows_its_inputs,
    the_compilers_own_cuda_graphs_work,
    warmup_loads_what_the_first_call_runs,
]
