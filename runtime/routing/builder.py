"""The process that looks up and builds for a program, so that neither holds the program's GIL. It sees no GPU.

It applies the rule itself, and forks a child for each distinct build. The binaries reach the program through Triton's
cache.
"""

import math
import os
import sys
from collections import defaultdict
from multiprocessing.connection import Connection
from typing import Any

import joblib
import torch
from triton.runtime import driver

from warptune._buckets import token_fields
from warptune.kernels.core.estimates import estimated_seconds
from warptune.kernels.core.faults import summary
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.targets import target_of
from warptune.records import Answer, Config, Device
from warptune.runtime.lookup.resolver import Configs, registry, use
from warptune.runtime.routing.background import Reply, Request
from warptune.runtime.routing.dry_run import Call, NotBuilt, never_compiling
from warptune.runtime.routing.rule import choose
from warptune.tuner.compile import StandInDriver, build_host_stub
from warptune.tuner.process.child import Cancelled, Child, Failure, first_ready, parent_only

_MOST_CHILDREN = 8
_ALLOWED_S = 300.0
_IDLE_S = 30.0
_AS_QUICK = 1.02


class _Driver(StandInDriver):
    def get_current_device(self) -> str:
        """What this process holds in memory need not be in another folder."""
        return super().get_current_device() + os.environ["TRITON_CACHE_DIR"]


class _Compiler:
    def build(self, call: Call, config: Config) -> None:
        torch.backends.cuda.matmul.fp32_precision = call.fp32_precision
        os.environ["TRITON_CACHE_DIR"] = call.cache
        driver.set_active(_Driver(target_of(call.device)))
        call.dry_run(config, _compile)


def _compile(run: Any, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    build_host_stub(run(function, *arguments, **options | {"warmup": True}))


class _Builder:
    def __init__(self, program: "Connection[Any, Any]") -> None:
        self._program = program
        self._children = [
            Child(_Compiler, "building") for _ in range(min(_MOST_CHILDREN, joblib.cpu_count() // 2 or 1))
        ]
        # For each build that is queued or running, the calls that need it. The most needed goes first.
        self._waiting: dict[str, list[tuple[Call, Config, Reply]]] = {}
        self._running: dict[Child, str] = {}
        self._configs: defaultdict[tuple[object, ...], list[Config]] = defaultdict(list)

    def serve(self) -> None:
        while True:
            for child in self._children:
                if child not in self._running and (queued := self._waiting.keys() - self._running.values()):
                    self._running[child] = build = max(queued, key=lambda each: len(self._waiting[each]))
                    child.send(_ALLOWED_S, "build", *self._waiting[build][0][:2])
            if not self._running and not self._program.poll(_IDLE_S):
                for child in self._children:
                    child.kill()
                self._program.poll(None)
            try:
                if ready := self._running and first_ready(self._running, self._program):
                    self._collect(ready)
                    continue
            except Cancelled:
                pass
            self._take(self._program.recv())

    def _take(self, request: Request) -> None:
        reply, config = Reply(request.number), request.config
        if config is None:
            try:
                choice, answer = choose(request.call.op, request.fields, request.call.device, request.setting)
            except Exception as error:
                return self._program.send(reply._replace(fault=summary(error)))
            if choice.ours and choice.kernel == "matmul" and answer.match != "exact":
                answer = answer.model_copy(update={"config": self._shared(answer, request.call.device)})
            reply, config = reply._replace(choice=choice, answer=answer), answer.config
            if not choice.ours:
                return self._program.send(reply)
        return self._advance(request.call, config, reply)

    def _shared(self, answer: Answer, device: Device) -> Config:
        """Each fitted tile is a build. One that the layer already has serves where it is expected to be as quick."""
        kernel = registry().get(answer.kernel)
        problem, tokens = parse_problem(kernel, answer.problem), token_fields(answer.kernel, answer.problem)
        known = self._configs[device.name, *(item for item in answer.problem.items() if item[0] not in tokens)]

        def seconds(config: Config) -> float:
            is_fit = config["implementation"] == answer.config["implementation"]
            is_fit = is_fit and not kernel.rejects(problem, config, device)
            return (is_fit and estimated_seconds(kernel, problem, config, device, {})) or math.inf

        if known and seconds(best := min(known, key=seconds)) < _AS_QUICK * seconds(answer.config):
            return best
        if answer.config not in known:
            known.append(answer.config)
        return answer.config

    def _advance(self, call: Call, config: Config, reply: Reply) -> None:
        """Replies once the cache has all that the call launches."""
        try:
            with never_compiling():
                _Compiler().build(call, config)
        except NotBuilt as missing:
            self._waiting.setdefault(str(missing), []).append((call, config, reply))
            return
        except Exception as error:
            reply = reply._replace(fault=summary(error))
        self._program.send(reply)

    def _collect(self, child: Child) -> None:
        (_, _, reply), *others = self._waiting.pop(self._running.pop(child))
        try:
            child.receive()
        except Exception as error:
            detail = error.detail if isinstance(error, Failure) else summary(error)
            reply = reply._replace(fault=detail.splitlines()[-1])
        self._program.send(reply)
        for each in others:
            self._advance(*each)


def main() -> None:
    os.nice(10)
    program: Connection[Any, Any] = Connection(int(sys.argv[1]))
    parent_only.add(program.fileno())
    try:
        use(Configs(program.recv()))
        _Builder(program).serve()
    except (EOFError, ConnectionError):  # The program has ended.
        pass
