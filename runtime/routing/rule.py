"""The one rule that says whether a problem goes to our kernel: for `accelerate` and the compile back end.

PyTorch's op runs unless ours is known to be faster on this device. A tuned result can show that on any card. Without
one, only the classes of problems in `_UNTUNED` count, and only on the cards on which they were raced.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from warptune._buckets import token_fields
from warptune.errors import InvalidInput
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.problems import size_fields
from warptune.kernels.lookup.query import Query
from warptune.records import Answer, Config, Device, Result, Scalar, device_key
from warptune.runtime.lookup.resolver import configs, registry
from warptune.runtime.lookup.snapshot_file import Choice, Setting

_RACED_CARDS = {device_key(name) for name in ("NVIDIA H100 80GB HBM3", "NVIDIA H200")}
# A result also has times of what the program would not have called.
_RIVALS = ("DeepGEMM", "FlashAttention", "FlashMLA", "Humming", "Liger", "copy")
# PyTorch's time over ours: what a neighbour's result must show, and what a fused op may lose to a compiled baseline.
_NEIGHBOUR_GAIN, _FUSED_LOSS = 1.05, 0.9
# An eager call of ours takes the host longer than PyTorch's. The device hides that only behind a kernel this long.
_HIDES_HOST_US = 30.0


def _matmul_wins(problem: Any, setting: Setting, config: Config) -> bool:
    if problem.element_bytes != 2:
        return False
    if problem.tma_obstacle() or problem.tma_store_obstacle():  # cuBLAS then falls back to old kernels.
        return bool(problem.aligned and problem.layout == "nt" and problem.m * problem.n * problem.k >= 2**33)
    if problem.layout != "nt":
        return False
    if setting == "fused":
        return True
    if setting == "eager":
        return bool(problem.m <= 128 and problem.n * problem.k >= 3 * 2**24)
    return bool(problem.m <= 128 or problem.gated)


def _attention_wins(problem: Any, setting: Setting, config: Config) -> bool:
    """With a mask, a cap or sinks PyTorch has no quick kernel, which is the setting `fused`."""
    is_usual = problem.head_dim in (64, 128) and problem.v_head_dim == problem.head_dim
    return setting == "fused" or (is_usual and (config["implementation"] == "hopper" or problem.q_len == 1))


def _experts_win(problem: Any, setting: Setting, config: Config) -> bool:
    return problem.format in ("bfloat16", "float16") and problem.layout == "nt"


def _if_fused(problem: Any, setting: Setting, config: Config) -> bool:
    return setting == "fused"


_NORMS = "rms_norm", "rms_norm_backward"
_UNTUNED: dict[str, Callable[[Any, Setting, Config], bool]] = {
    "matmul": _matmul_wins,
    "grouped_matmul": _experts_win,
    **dict.fromkeys(("attention", "attention_backward"), _attention_wins),
    **dict.fromkeys((*_NORMS, "rotary"), _if_fused),
}


def mode() -> str:
    """`always` runs our kernel wherever it can express the call, and `never` nowhere."""
    if (text := os.environ.get("WARPTUNE_ROUTING", "").strip().lower() or "auto") not in ("auto", "always", "never"):
        raise InvalidInput(f"WARPTUNE_ROUTING must be auto, always or never, not {text!r}", "WARPTUNE_ROUTING")
    return text


def choose(name: str, fields: Mapping[str, Scalar], device: Device, setting: Setting) -> tuple[Choice, Answer]:
    """With the answer whose config ours would run. A snapshot's choice stands, and the next snapshot has this one."""
    query, answer = configs().answer(kernel := registry().get(name), fields, device)
    if (asked := mode()) != "auto":
        ours, reason = asked == "always", f"WARPTUNE_ROUTING is {asked}"
    elif pinned := configs().pinned_choice(answer, setting):
        return pinned, answer
    else:
        answer = _with_evidence(query, answer)
        ours, reason = _verdict(kernel, query.problem, answer, device, setting)
    choice = Choice(kernel=name, problem=answer.problem, device=device.name, setting=setting, ours=ours, reason=reason)
    configs().note(choice, answer, device)
    return choice, answer


def _with_evidence(query: Query, answer: Answer) -> Answer:
    """The same layer's result at another token count tells the gain, even where the lookup passed over its config.

    That holds within an implementation, where the cost model has only fitted the tile to this count.
    """
    if answer.match in ("exact", "nearest"):
        return answer
    if (near := configs().tuned_nearby(query, token_fields(answer.kernel, answer.problem))) is None:
        return answer
    is_alike = near.config.get("implementation") == answer.config.get("implementation")
    if not is_alike and query.space.rejects(near.config):
        return answer
    return answer.model_copy(
        update={"match": "nearest", "result": near.result, "config": (answer if is_alike else near).config}
    )


def _verdict(kernel: Kernel, problem: Any, answer: Answer, device: Device, setting: Setting) -> tuple[bool, str]:
    if _was_wrong_nearby(kernel, answer, device):
        return False, "its config was found wrong at another size"
    is_raced = device_key(device.name) in _RACED_CARDS
    has_run = kernel.run_on_hardware(str(answer.config.get("implementation")), device.target) is not False
    wins = is_raced and has_run and kernel.name in _UNTUNED and _UNTUNED[kernel.name](problem, setting, answer.config)
    result = answer.result if answer.match in ("exact", "nearest") else None
    if result and (times := _times_of_pytorch(result, setting)):
        gain, is_exact = min(times) / result.time_us, answer.match == "exact"
        measured = f"tuned{'' if is_exact else ' at a size nearby'}, it has {gain:.2f} times PyTorch's speed"
        if setting == "eager" and result.time_us < _HIDES_HOST_US and kernel.name == "matmul" and not wins:
            return False, "it is so short that the host's time decides"
        if gain >= (1.0 if is_exact else _NEIGHBOUR_GAIN):
            return True, measured
        if setting == "fused" and kernel.name in _NORMS and gain >= _FUSED_LOSS:
            return True, "tuned, it is level with `torch.compile`'s one pass, and eager code takes several"
        if not wins or gain < (_FUSED_LOSS if setting == "fused" or not is_exact else 1.0):
            return False, measured
    if wins:
        return True, "such problems were measured faster on this card"
    if is_raced:
        return False, "untuned, such problems are not known to be faster"
    if any(_has_results(name, device) for name in _UNTUNED):
        return False, f"it has not been tuned on {device.name}"
    return False, nothing_tuned(device.name)


def _times_of_pytorch(result: Result, setting: Setting) -> list[float]:
    """What the program would run. An eager one gains nothing from what `torch.compile` could do."""
    if setting != "compiled" and "eager" in result.baselines:
        return [result.baselines["eager"]]
    return [us for name, us in result.baselines.items() if not name.startswith(_RIVALS)]


def nothing_tuned(device: str) -> str:
    return f"nothing has been tuned on {device}"


def _has_results(name: str, device: Device) -> bool:
    kernel = registry().get(name)
    return configs().has_results(kernel, kernel.suites()["selftest"][0], device)


def _was_wrong_nearby(kernel: Kernel, answer: Answer, device: Device) -> bool:
    """One choice serves a range of token counts, and the lookup has cleared its config for only one of them."""
    sizes = size_fields(kernel.Problem)
    return any(
        (found.kernel, found.target, found.config) == (kernel.name, device.target, answer.config)
        and all(answer.problem.get(name) == value for name, value in found.problem.items() if name not in sizes)
        for found in configs().wrong_configs()
    )
