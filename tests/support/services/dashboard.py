"""The service on a loopback port of this process, with scripted workers that pass for GPUs."""

import itertools
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn
from playwright.sync_api import expect
from support.cases.stored import CARD, eventually, result_for
from support.kernels.marked import MARKUP
from support.services.scripted_pool import scripted

from warptune import Trial
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import parse_problem
from warptune.service.api.app import create_app
from warptune.service.settings import Settings

CONFIGS = [
    {"block": block, MARKUP: value, "unroll": unroll}
    for unroll, value, block in itertools.product([1, 2, 3, 4], ["plain", MARKUP], [8, 4, 2, 1])
]


def visit(page, url):
    """Returns once every figure is drawn."""
    page.goto(url)
    expect(page.locator("#search page-part > p, plotly-figure:not(:has(svg))")).to_have_count(0)


class Dashboard:
    def __init__(self, url, http, operations, pool):
        self.url, self.http, self.operations, self.pool = url, http, operations, pool

    def result(self, problem, config=CONFIGS[0], kernel="marked", **fields):
        """Not stale unless `fields` make it so."""
        import triton

        loaded = self.operations.catalog.get(kernel)
        code = fingerprint(loaded, parse_problem(loaded, problem), config)
        fields = {"triton": triton.__version__, "fingerprint": code, **fields}
        return result_for(problem, config, kernel=kernel, **fields)

    def publish(self, problem, **fields):
        self.operations.publish(self.result(problem, **fields))

    def try_configs(self, script, configs):
        """`block` alone decides a time."""
        for config in configs:
            script.steps.put(
                Trial(problem=script.task.problem, config=config, status="ok", time_us=10 * config["block"])
            )

    def finish(self, script, config=CONFIGS[0], **fields):
        fields = {"source": "tuned", "device": script.device, "kernel": script.task.kernel, **fields}
        script.steps.put(self.result(script.task.problem, config, **fields))
        script.stop()


@contextmanager
def dashboard(database_url, devices=(CARD,), **settings):
    kernels = [str(Path(__file__).parents[1] / "kernels" / name) for name in ("marked.py", "modelled.py")]
    with (
        scripted(database_url, devices, kernels) as (operations, pool),
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        app = create_app(operations, Settings(**settings), "127.0.0.1", threading.Event())
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none", loop="asyncio"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            eventually(lambda: server.started and len(operations.devices()) >= len(devices))
            with httpx.Client(base_url=url, headers={"Accept": "text/html"}, timeout=120) as http:
                yield Dashboard(url, http, operations, pool)
        finally:
            server.should_exit = True
            thread.join()
