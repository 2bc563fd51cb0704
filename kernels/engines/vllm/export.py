"""Results as vLLM's config files. Each batch size gets our config only where it beat vLLM's."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from warptune._format import format_fields
from warptune.errors import InvalidInput, WarptuneError
from warptune.kernels.core.noise import clearly_faster
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.engines.engine import ExportedFile
from warptune.kernels.engines.vllm.adapter import FROM_FOLDER, Adapter
from warptune.kernels.engines.vllm.config_files import BATCH_SIZES, FOLDER_VARIABLE, Table, table_text
from warptune.kernels.engines.vllm.dense import BlockFp8Matmul
from warptune.kernels.engines.vllm.moe import FusedMoe
from warptune.kernels.lookup.rank import choose
from warptune.records import INTERPRETER, Config, Result

ADAPTERS: dict[str, Adapter] = {adapter.name: adapter for adapter in (FusedMoe(), BlockFp8Matmul())}
_OURS, _NOT_FASTER, _UNTUNED = "ours", "vLLM's, which was not beaten", "vLLM's, not tuned"
_EXPORTED = f"ours, already in {FOLDER_VARIABLE}"
_NOT_RACED = "vLLM's, from a file that the tuning did not race; tune again"
_STALE = "vLLM's, as ours is from another Triton or kernel"


@dataclass(frozen=True)
class ConfigFile(ExportedFile):
    kernel: str
    table: Table


def config_files(results: Iterable[Result]) -> list[ConfigFile]:
    grouped: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if (adapter := ADAPTERS.get(result.kernel)) and result.eligible and result.device != INTERPRETER:
            grouped[adapter.file_name(parse_problem(adapter, result.problem), result.provenance.device)].append(result)
    if not grouped:
        raise WarptuneError(
            f"no GPU has such tuned results of {' or '.join(ADAPTERS)}; `warptune tune --model CONFIG --engine vllm` "
            "makes them"
        )
    return [_config_file(name, grouped[name]) for name in sorted(grouped)]


def instructions(files: list[ConfigFile], folder: Path) -> list[str]:
    kernels, quoted = {file.kernel for file in files}, shlex.quote(str(folder.resolve()))
    lines = []
    if FusedMoe.name in kernels:
        lines += [
            "Restart the server with the folder of the E= files, and with the kernel that they are for:",
            f"  {FOLDER_VARIABLE}={quoted} vllm serve MODEL --moe-backend triton",
        ]
    if BlockFp8Matmul.name in kernels:
        lines += [
            "vLLM reads the N= files only inside its package. Copy them, and restart with --linear-backend triton:",
            f"  cp {quoted}/N=*.json {shlex.quote(str(ADAPTERS[BlockFp8Matmul.name].shipped_folder()))}",
        ]
    return lines


def _config_file(name: str, results: list[Result]) -> ConfigFile:
    """It replaces vLLM's file whole, so it also gives vLLM's config for the batch sizes that were not tuned."""
    _check_one_layer(name, results)
    first = results[0]
    adapter, device = ADAPTERS[first.kernel], first.provenance.device
    their_sizes = next(iter(adapter.tables(parse_problem(adapter, first.problem), device).values()), BATCH_SIZES)
    tuned: dict[int, list[Result]] = defaultdict(list)
    for result in results:
        tuned[int(str(result.problem["m"]))].append(result)
    entries = {size: _entry(adapter, first, size, tuned[size]) for size in {*their_sizes, *tuned}}
    table = {size: config for size, (config, _) in entries.items()}
    origins = Counter(origin for _, origin in entries.values())
    summary = "; ".join(f"{times} {origin}" for origin, times in sorted(origins.items()))
    return ConfigFile(name, table_text(table), summary, adapter.name, table)


def _entry(adapter: Adapter, like: Result, batch_size: int, results: list[Result]) -> tuple[Config, str]:
    problem, device = parse_problem(adapter, like.problem | {"m": batch_size}), like.provenance.device
    source, theirs = next(iter(adapter.vllm_configs(problem, device).items()))
    answer = choose(adapter, problem, device, results)
    if answer.result is None:
        return theirs, _UNTUNED
    if answer.match != "exact":
        return theirs, _STALE
    origin = _verdict(answer.result, source)
    if answer.config == theirs:
        origin = _EXPORTED if source == FROM_FOLDER else _NOT_FASTER
    return answer.config if origin == _OURS else theirs, origin


def _verdict(result: Result, baseline: str) -> str:
    if baseline in result.baselines:
        error = (result.spread or 0) / 2  # a result keeps no sample count; this holds for seven samples of each
        return _OURS if clearly_faster(result.time_us, result.baselines[baseline], error) else _NOT_FASTER
    return _OURS if baseline in result.failed_baselines else _NOT_RACED


def _check_one_layer(name: str, results: list[Result]) -> None:
    """A MoE file's name tells neither the hidden size nor top_k, and one name covers every H200."""
    layers = {
        f"{format_fields({field: value for field, value in result.problem.items() if field != 'm'})} on {result.device}"
        for result in results
    }
    if len(layers) > 1:
        listed = "; ".join(sorted(layers))
        raise InvalidInput(f"vLLM reads one file, {name}, for all of these: {listed}. Choose with --job or --device")
