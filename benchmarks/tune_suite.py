"""Starts a service, tunes a suite over HTTP, and fetches each winner as an inference team would.

python benchmarks/tune_suite.py matmul llm --db sqlite:///llm.db
warptune bench matmul --suite llm --db sqlite:///llm.db
"""

import argparse
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from warptune import Client


@contextmanager
def service(db: str, *options: str) -> Iterator[Client]:
    command = [sys.executable, "-m", "warptune.cli", "serve", "--port=0", f"--db={db}", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            log = iter(server.stdout or ())
            for line in log:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"serving at (\S+) ", line):
                    break
            else:
                sys.exit("the service did not start")
            threading.Thread(target=sys.stderr.writelines, args=(log,), daemon=True).start()
            with Client(found[1], timeout=120) as client:
                yield client
        finally:
            server.terminate()
            server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernel")
    parser.add_argument("suite")
    parser.add_argument("--db", required=True)
    parser.add_argument("--trials", type=int, help="for each problem")
    parser.add_argument("--seconds", type=float, help="for each problem")
    options = parser.parse_args()

    started = time.monotonic()
    with service(options.db) as client:
        problems = client.kernel(options.kernel).suites[options.suite]
        job = client.tune(options.kernel, problems, trials=options.trials, seconds=options.seconds)
        job = client.wait(job.id)
        statuses = Counter(trial.status for trial in client.trials(job.id))
        print(f"{job.state} on {job.device} after {time.monotonic() - started:.0f} s; trials: {dict(statuses)}")
        if job.state != "succeeded":
            sys.exit(job.error)
        for problem in problems:
            answer = client.best(options.kernel, problem)
            if answer.match != "exact":
                sys.exit(f"the answer for {problem} is {answer.match}")
            print(*problem.values(), "->", *answer.config.values())


if __name__ == "__main__":
    main()
