"""A team's whole installation, and the ways to break it in mid-job. The tests and benchmarks/soak.py share it."""

import itertools
import json
import signal
from contextlib import ExitStack, suppress

import psycopg
from support.services.ray_cluster import kill_all
from support.services.server import SUPPORT, Server, still_alive, wait_until

from warptune import Unavailable

FAULTS = ("kill_worker", "kill_node", "kill_scheduler", "restart_database", "depose_scheduler")
_TRIALS = 12
_PATIENCE_S = 280


class Fleet:
    """A context manager: a scheduler, a standby and a replica on one PostgreSQL, and a cluster with two GPU nodes."""

    def __init__(self, folder, cluster, postgres, kernels=(), env=None):
        self._kernels, self._env = [SUPPORT / "kernels/paced.py", *kernels], cluster.env | (env or {})
        self._folder, self._cluster, self._postgres = folder, cluster, postgres
        self._db = postgres.new_database()
        self._numbers = itertools.count(1)
        self._schedulers = {}
        self._servers = []
        self._stack = ExitStack()
        self.acknowledged = {}  # Each job's budget, by its id.
        self._seen = {}  # Each job's trials, as they stood before a fault.

    def __enter__(self):
        with self._stack:
            self.replica = self._start(self._db, workers=False)
            self._start_scheduler()
            self._start_scheduler()
            self.client = self._stack.enter_context(self.replica).client
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exception):
        for server in self._servers:
            server.process.kill()
        self._stack.close()

    @property
    def logs(self):
        return "\n".join(server.log for server in self._servers)

    def wait_for_workers(self, count):
        self._wait(lambda: all(server.printed_url() for server in self._schedulers.values()), "both schedulers")
        self._wait(lambda: sum(device.workers for device in self.client.devices()) == count, f"{count} workers")

    def survive(self, fault, chance):
        """Strikes in mid-job, and checks that job. A blow that came too late to interrupt a task is struck again."""
        while True:
            self.wait_for_workers(2)
            job = self._submit(problems=2, trials=_TRIALS)
            moment = chance.randint(1, _TRIALS // 2)
            self._wait(lambda job=job, moment=moment: self._fewest_trials(job) >= moment, "trials of both problems")
            queued = self._submit(problems=1, trials=2)
            self._seen[job] = list(self.client.trials(job))
            getattr(self, fault)(chance)
            for each in (job, queued):
                self._wait(lambda each=each: self.client.job(each).finished, f"job {each} to end after {fault}")
                self._check_job(each)
            if self._query(f"SELECT id FROM tasks WHERE job_id = {job} AND attempt > 1"):
                return

    def audit(self):
        """Checks its jobs once more, and that the database has no other `paced` one. Counts their trials."""
        assert sorted(job.id for job in self.client.jobs(kernel="paced")) == sorted(self.acknowledged)
        stored = sum(map(self._check_job, self.acknowledged))
        tasks = "SELECT tasks.id FROM tasks JOIN jobs ON jobs.id = job_id WHERE kernel = 'paced'"
        assert self._query(f"SELECT count(*) FROM trials WHERE task_id IN ({tasks})") == [stored]
        assert self._query("SELECT count(*) FROM results WHERE kernel = 'paced'") == [len(self._query(tasks))]
        assert "Traceback" not in self.logs, self.logs
        return stored

    def kill_worker(self, chance):
        """Its process, or the actor around it."""
        [worker] = self._cluster.workers(chance.choice(("one", "two")))
        doomed = [worker, *worker.children(recursive=True)]
        kill_all([chance.choice((worker, worker.parent()))])
        self._wait(lambda: not still_alive(doomed), "the worker's processes to end")

    def kill_node(self, chance):
        name = chance.choice(("one", "two"))
        self._cluster.kill_node(name)
        self._cluster.add_node(name)

    def kill_scheduler(self, chance):
        workers = self._cluster.workers()
        holders = [*workers, *(worker.parent() for worker in workers)]
        self._schedulers.pop(self._leader()).stop(signal.SIGKILL)
        self._wait(lambda: not still_alive(holders), "the dead scheduler's actors to end")
        self._start_scheduler()

    def restart_database(self, chance):
        self._postgres.stop(chance.choice(("fast", "immediate")))
        self._postgres.start()

    def depose_scheduler(self, chance):
        """It sleeps through a restart of the database, and wakes with trials in hand once the standby has its lock."""
        name = self._leader()
        self._schedulers[name].process.send_signal(signal.SIGSTOP)
        try:
            self.restart_database(chance)
            self._wait(lambda: self._leader() not in (name, None), "the standby to take over")
        finally:
            self._schedulers[name].process.send_signal(signal.SIGCONT)

    def _start(self, db, **options):
        server = Server(self._folder, db=db, kernels=self._kernels, env=self._env, **options)
        self._servers.append(server)
        self._stack.callback(server.stop)
        return server

    def _start_scheduler(self):
        name = f"scheduler-{next(self._numbers)}"
        db = f"{self._db}&application_name={name}"
        self._schedulers[name] = self._start(db, ray=self._cluster.address)

    def _leader(self):
        holders = self._query(
            "SELECT application_name FROM pg_locks JOIN pg_stat_activity USING (pid) "
            f"WHERE classid = {int.from_bytes(b'warp')} AND datname = current_database()"
        )
        return holders[0] if holders else None

    def _submit(self, problems, trials):
        wanted = [{"n": 64 + next(self._numbers), "pause_ms": 25} for _ in range(problems)]
        job = self.client.tune("paced", wanted, trials=trials)
        self.acknowledged[job.id] = trials
        return job.id

    def _fewest_trials(self, job_id):
        return min(problem.trials for problem in self.client.job(job_id).progress)

    def _check_job(self, job_id):
        job, trials, seen = self.client.job(job_id), list(self.client.trials(job_id)), self._seen.get(job_id, [])
        budget = self.acknowledged[job_id]
        assert job.state == "succeeded", job.error
        assert [result.problem for result in job.results] == job.problems
        assert trials[: len(seen)] == seen, "a stored trial was lost"
        distinct = {json.dumps([trial.problem, trial.config], sort_keys=True) for trial in trials}
        assert len(trials) == len(distinct) == budget * len(job.problems), "a trial was lost or doubled"
        assert [problem.trials for problem in job.progress] == [budget] * len(job.problems)
        assert {trial.status for trial in trials} == {"ok"}, [trial.detail for trial in trials if trial.detail]
        return len(trials)

    def _query(self, statement):
        with psycopg.connect(self._db) as connection:
            return [row[0] for row in connection.execute(statement)]

    def _wait(self, condition, what):
        def patiently():
            with suppress(Unavailable):
                return condition()

        try:
            wait_until(patiently, what, _PATIENCE_S, pause=0.1)
        except AssertionError as error:
            error.add_note(self.logs)
            raise
