"""Measures config lookups against an empty `async` route of the same server. Needs wrk.

python benchmarks/lookups.py                                   100,000 and a million results, in SQLite
python benchmarks/lookups.py --results 100000 --db URL         in this database, which is seeded if it is empty

Each lookup asks what this server was never asked: a stored problem, or sizes that have no result. All kinds take turns
for a second each, and the medians are reported.
"""

import argparse
import itertools
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.parse import urlencode

import httpx
import psutil
from seeding import DEVICES, OPTIONS, Case, cases, seed

from warptune import Client
from warptune.db.core.database import Database

_MOST_IN_A_ROUND = 10_000
_TARGETS = {"exact": 0.2}
_MATCHES = ("exact", "nearest")
_KINDS = ("empty", *_MATCHES)
_SCRIPT = """
local requests, sent = {}, 0
function init(arguments)
  for path in io.lines(arguments[1]) do requests[#requests + 1] = wrk.format("GET", path) end
end
function request()
  sent = sent + 1
  return requests[(sent - 1) % #requests + 1]
end
"""
# `warptune serve`, with one more route. It is matched first, and passes through the same middleware.
_SERVE = """
from warptune.cli.main import main
from warptune.service import server

async def empty():
    pass

def with_empty_route(*arguments, create_app=server.create_app, **options):
    app = create_app(*arguments, **options)
    app.get("/empty")(empty)
    app.router.routes.insert(0, app.router.routes.pop())
    return app

server.create_app = with_empty_route
main()
"""


class Server(NamedTuple):
    url: str
    process: psutil.Process


class Round(NamedTuple):
    requests: int
    per_second: float
    cpu_us: float  # The server's, for each request.


@contextmanager
def serving(db: str, folder: Path) -> Iterator[Server]:
    log = folder / f"{time.monotonic_ns()}.log"
    command = [sys.executable, "-c", _SERVE, "serve", "--no-workers", "--port=0", f"--db={db}"]
    with log.open("w") as output, subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as process:
        try:
            while not (found := re.search(r"serving at (\S+) ", log.read_text())):
                if process.poll() is not None:
                    sys.exit(f"the service ended:\n{log.read_text()}")
                time.sleep(0.1)
            yield Server(found[1], psutil.Process(process.pid))
        finally:
            process.terminate()


def read_all_results(url: str) -> int:
    """Their size. It also brings them into the system's cache, so that the disk is not what is measured."""
    with closing(Database(url)) as database, database.read() as connection:
        return connection.exec_driver_sql("SELECT sum(length(record)) FROM results").scalar() or 0


def path_of(case: Case) -> str:
    query = {"device": DEVICES[case.device].name, "m": case.m, "n": case.n, "k": case.k, **OPTIONS[case.options]}
    return f"/v1/configs/matmul?{urlencode(query)}"


def _is_for_its_own_problem(answer: dict) -> bool:
    return bool(answer["result"]) and answer["result"]["problem"] == answer["problem"]


class Subject:
    """A server on a seeded database, and the lookups that it has not yet been asked."""

    def __init__(self, server: Server, results: int, folder: Path, connections: int, rounds: int) -> None:
        self.server, self.rounds = server, defaultdict[str, list[Round]](list)
        self._folder, self._connections = folder, connections
        chance, source = random.Random(0), cases()
        stored = list(itertools.islice(source, results))
        taken = set(stored)
        # Any m at all, which in some layouts makes the nearest configs illegal.
        others = (case._replace(m=case.m + chance.randrange(8)) for case in source)
        unstored = dict.fromkeys(
            itertools.islice((case for case in others if case not in taken), _MOST_IN_A_ROUND * rounds)
        )
        self._unasked = {"exact": chance.sample(stored, results), "nearest": list(unstored)}

    def warm_up(self) -> None:
        """Loads each family's index, and checks that the answers are of the kinds meant."""
        with httpx.Client(base_url=self.server.url, timeout=120) as http:
            for match in _MATCHES:
                replies = [http.get(path_of(case)).raise_for_status() for case in self._take(match, 500)]
                answers = [reply.json() for reply in replies]
                if any(_is_for_its_own_problem(each) != (match == "exact") for each in answers):
                    sys.exit(f"a lookup that should be {match} is not. Was the database seeded with this many results?")
                slowest = max(reply.elapsed.total_seconds() for reply in replies)
                print(f"  {match}: {dict(Counter(each['match'] for each in answers))}, the slowest in {slowest:.2f} s")

    def run(self, kind: str) -> None:
        if kind == "empty":
            self.rounds[kind].append(self._wrk(["/empty"]))
        elif wanted := self._unasked[kind][:_MOST_IN_A_ROUND]:
            measured = self._wrk(list(map(path_of, wanted)))
            # Those in flight at the end were asked too. A round that ran out has asked some twice, and is left out.
            self._take(kind, measured.requests + self._connections + 1)
            if measured.requests <= len(wanted):
                self.rounds[kind].append(measured)

    def _take(self, match: str, number: int) -> list[Case]:
        taken, self._unasked[match] = self._unasked[match][:number], self._unasked[match][number:]
        return taken

    def _wrk(self, paths: list[str]) -> Round:
        script, listed = self._folder / "script.lua", self._folder / "paths"
        script.write_text(_SCRIPT)
        listed.write_text("\n".join(paths))
        command = ["wrk", "-t1", f"-c{self._connections}", "-d1s", f"-s{script}", self.server.url, "--", str(listed)]
        before = sum(self.server.process.cpu_times()[:2])
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        spent = sum(self.server.process.cpu_times()[:2]) - before
        found = re.search(r"(\d+) requests in.*Requests/sec: +([\d.]+)", output, re.DOTALL)
        if not found or "Non-2xx" in output or "Socket errors" in output:
            sys.exit(f"some requests failed:\n{output}")
        return Round(int(found[1]), float(found[2]), 1e6 * spent / int(found[1]))

    def rate(self, kind: str) -> float:
        if not self.rounds[kind]:
            sys.exit(f"too few results for a second of lookups that are {kind}")
        return median(each.per_second for each in self.rounds[kind])


def slowest_arrival(reader: Server, writer: Server) -> float:
    """Seconds from publishing on one replica until another, which has answered that lookup before, gives the result."""
    delays = []
    with Client(reader.url, timeout=120) as reading, Client(writer.url, timeout=120) as writing:
        for result in list(itertools.islice(writing.results(winners=True), 10)):
            origin = result.provenance
            caller = {"device": result.device, "triton": origin.triton, "fingerprints": [origin.fingerprint]}
            reading.best(result.kernel, result.problem, **caller)
            origin.measured_at += timedelta(seconds=1)
            stored, start = writing.publish(result).result, time.perf_counter()
            while reading.best(result.kernel, result.problem, **caller).result != stored:
                if time.perf_counter() - start > 30:
                    sys.exit("a replica did not serve a new result within 30 s")
            delays.append(time.perf_counter() - start)
    return max(delays)


def report(subject: Subject, smallest: Subject) -> None:
    print(f"  {'':20} {'a second':>9} {'CPU µs':>7} {'of empty':>9} {'target':>7} {'cost over the smallest':>23}")
    for kind in _KINDS:
        rate, cpu_us = subject.rate(kind), median(each.cpu_us for each in subject.rounds[kind])
        target, growth = _TARGETS.get(kind, ""), smallest.rate(kind) / rate - 1
        print(f"  {kind:20} {rate:9,.0f} {cpu_us:7.0f} {rate / subject.rate('empty'):9.2f} {target:7} {growth:+23.0%}")
    peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{subject.server.process.pid}/status").read_text())
    print(f"  the server's peak memory: {int(peak[0]) * 1024 / 1e6:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=int, nargs="+", default=[100_000, 1_000_000], help="6 GB for a million")
    parser.add_argument("--db", nargs="+", help="a URL for each number of results; otherwise temporary SQLite files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--connections", type=int, default=32)
    arguments = parser.parse_args()
    if not shutil.which("wrk"):
        sys.exit("this benchmark needs wrk, which is not on the PATH. On Debian and Ubuntu: apt-get install wrk")
    if arguments.db and len(arguments.db) != len(arguments.results):
        parser.error("give one --db for each number in --results")
    with ExitStack() as stack:
        folder, subjects = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        urls = arguments.db or [f"sqlite:///{folder}/{place}.db" for place in range(len(arguments.results))]
        for results, url in zip(arguments.results, urls, strict=True):
            print(f"preparing {results:,} results", flush=True)
            if not read_all_results(url):
                seed(url, results)
            server = stack.enter_context(serving(url, folder))
            subjects.append(Subject(server, results, folder, arguments.connections, arguments.rounds))
            subjects[-1].warm_up()
        for url in urls:
            read_all_results(url)
        for _, kind, subject in itertools.product(range(arguments.rounds), _KINDS, subjects):
            subject.run(kind)
        for results, url, subject in zip(arguments.results, urls, subjects, strict=True):
            with serving(url, folder) as replica:
                delay = slowest_arrival(subject.server, replica)
            print(f"{results:,} results in {url.partition(':')[0]}, {arguments.connections} connections")
            report(subject, subjects[0])
            print(f"  a result published on another replica is served within {delay:.3f} s")


if __name__ == "__main__":
    main()
