from support.cases.stored import CARD, OTHER_CARD, result_for
from support.services.scripted_pool import scripted

from warptune import Device
from warptune.service.scheduler.task import MOST_PRECEDENTS

INTERPRETER = Device(name="cpu-interpreter", target="cpu", sm_count=3)
CONFIG = {"block": 1, "unroll": 2}


def test_the_most_relevant_history_comes_first_and_the_interpreter_stays_apart(database_url):
    with scripted(database_url, [CARD, INTERPRETER]) as (operations, pool):
        for block in (2, 4):
            job = operations.tune("tiny", [{"n": 64}], device=CARD.name)
            script = pool.next()
            script.trial(1)
            script.finish(block, day=block)
            operations.wait(job.id, 60)
        for device, problem in [
            (INTERPRETER, {"n": 32}),
            (OTHER_CARD, {"n": 64, "flavour": "fancy"}),
            (OTHER_CARD, {"n": 8}),
            (CARD, {"n": 64, "flavour": "fancy"}),
            (CARD, {"n": 100}),
            (CARD, {"n": 4}),
        ]:
            operations.publish(result_for(problem, CONFIG, device=device))

        operations.tune("tiny", [{"n": 64}], device=CARD.name)
        task = pool.next().task
        assert (task.incumbent, task.incumbent_match, task.resumed) == ({"block": 4, "unroll": 1}, "stale", [])
        assert [(each.device, *each.problem.values()) for each in task.history] == [
            (CARD.name, 64, "plain"),
            (CARD.name, 100, "plain"),
            (CARD.name, 4, "plain"),
            (CARD.name, 64, "fancy"),
            (OTHER_CARD.name, 8, "plain"),
            (OTHER_CARD.name, 64, "fancy"),
        ]
        assert [seen.config["block"] for seen in task.history[0].observations] == [1, 2, 4]
        assert [each.winner for each in task.history[:2]] == [task.incumbent, CONFIG]

        operations.tune("tiny", [{"n": 64}], device=INTERPRETER.name)
        assert [(each.device, each.problem["n"]) for each in pool.next().task.history] == [(INTERPRETER.name, 32)]


def test_history_is_cut_to_the_nearest(database_url):
    with scripted(database_url) as (operations, pool):
        for n in range(2, 22):
            operations.publish(result_for({"n": n}, CONFIG))
        operations.tune("tiny", [{"n": 1}])
        assert [each.problem["n"] for each in pool.next().task.history] == list(range(2, 2 + MOST_PRECEDENTS))
