"""`best`, `jobs` and `kernels` for the kernels of `autotune`."""

from support.cases.samples import foreign_result

KERNEL, DEVICE = "triton:names.scale", "--device=Card of names"


def test_typed_fields_find_a_winner_and_the_lists_know_its_kernel(service, remote):
    for block, (n, dtype) in enumerate([(64, "float16"), (64, "float32"), (128, "float16")]):
        problem = {"n": n, "causal": True, "tile": "[1,2]", "x:dtype": dtype}
        service.client.publish(foreign_result("Card of names", kernel=KERNEL, problem=problem, config={"BLOCK": block}))
    found = remote.json("best", KERNEL, "n=64", "causal=True", "x:dtype=float32", DEVICE)
    assert (found["match"], found["config"]) == ("exact", {"BLOCK": 1})
    assert "x:dtype=float32\n  x:dtype=float16" in remote("best", KERNEL, "n=64", DEVICE, status=2).stderr
    assert "this key has no winner" in remote("best", KERNEL, "n=7", DEVICE).stdout
    assert "causal" in remote("best", KERNEL, "casual=true", DEVICE, status=2).stderr

    assert {"matmul", KERNEL} <= {kernel["name"] for kernel in remote.json("kernels")["items"]}
    assert KERNEL not in {kernel.name for kernel in service.client.kernels()}
    shown = remote("kernels", KERNEL).stdout
    assert all(words in shown for words in ("tuned (3 problems)", "winners on sm_90", "0, 1, 2", "x:dtype"))
    assert KERNEL in remote("jobs", "--kernel=triton:names.scal", status=2).stderr
