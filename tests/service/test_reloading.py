"""`serve --reload`"""

import sys
from contextlib import closing
from unittest.mock import Mock

import pytest
from support.cases.stored import CARD
from support.services.scripted_pool import ScriptedPool
from support.services.server import SUPPORT, Server, wait_until

from warptune import InvalidInput
from warptune.kernels.core.epilogue import REGISTERED, forget_unloaded
from warptune.records import JobRequest
from warptune.service.pools import supervisor
from warptune.service.pools.base import Slot
from warptune.service.reloading import ReloadingCatalog
from warptune.service.scheduler.modes import scheduling, serving
from warptune.tuner.task import WorkerLost

KERNEL = (SUPPORT / "kernels/tiny.py").read_text().replace("[1, 2, 4, 8]", "sizes.BLOCKS")
KERNEL = KERNEL.replace("import torch\n", "import torch\nfrom edited_parts import sizes\n")
EPILOGUE = """
from warptune.kernels.common.activations import Relu
class Edited(Relu):
    name = "edited"
del Relu
"""
REQUEST = JobRequest(kernel="tiny", problems=[{"n": 8}])


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A kernel and an epilogue in one file, which imports from a package that has no `__init__.py`."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    (tmp_path / "edited_parts").mkdir()
    (sizes := tmp_path / "edited_parts/sizes.py").write_text("BLOCKS = [1]")
    (kernel := tmp_path / "edited_kernel.py").write_text(KERNEL + EPILOGUE)
    yield kernel, sizes
    for name in [name for name in sys.modules if name.startswith("edited_")]:
        del sys.modules[name]
    forget_unloaded()


@pytest.fixture
def catalog(files):
    catalog = ReloadingCatalog([str(files[0])])
    catalog.refresh()
    return catalog


def blocks(catalog):
    return catalog.description("tiny").spaces[0].space["block"]


def test_an_edit_to_an_imported_file_is_seen_even_if_it_keeps_the_size(catalog, files):
    for block in (2, 4, 8):
        files[1].write_text(f"BLOCKS = [{block}]")
        assert blocks(catalog) == [block]
    assert catalog.generation == 3


def test_a_renamed_epilogue_gives_up_its_old_name(catalog, files):
    files[0].write_text(KERNEL + EPILOGUE.replace('"edited"', '"renamed"'))
    catalog.refresh()
    assert {"edited", "renamed"} & REGISTERED.keys() == {"renamed"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def (", r"SyntaxError.*edited_kernel.py, line 1"),
        (EPILOGUE.replace('"edited"', '"half"') + "1 / 0", r"ZeroDivisionError.*edited_kernel.py, line 6"),
        ("raise SystemExit", "SystemExit"),
        ("", "no subclass"),
        (None, "no such file"),
    ],
)
def test_a_broken_file_refuses_its_jobs_and_keeps_the_loaded_code(catalog, files, text, message):
    kernel, epilogues = catalog.get("tiny"), dict(REGISTERED)
    files[0].unlink() if text is None else files[0].write_text(text)
    for request in (REQUEST, JobRequest(kernel="matmul", problems=[{"epilogue": "edited"}])):
        with pytest.raises(InvalidInput, match=message):
            catalog.refresh_for(request)
    catalog.refresh_for(JobRequest(kernel="matmul", problems=[{"epilogue": "gelu"}]))
    assert (catalog.get("tiny"), catalog.generation, epilogues) == (kernel, 0, REGISTERED)

    files[0].write_text(KERNEL)
    catalog.refresh_for(REQUEST)
    assert catalog.get("tiny") is not kernel


def test_a_missing_neighbour_is_found_once_it_is_written(catalog, files):
    files[0].write_text(f"import edited_later\n{KERNEL}")
    with pytest.raises(InvalidInput, match="edited_later"):
        catalog.refresh_for(REQUEST)
    files[0].with_name("edited_later.py").write_text("")
    catalog.refresh_for(REQUEST)
    assert catalog.generation == 1


def test_a_running_problem_keeps_its_worker_and_an_idle_one_is_replaced(catalog, files, tmp_path):
    pool = ScriptedPool([CARD, CARD])
    busy, idle = pool.slots
    pool.replace = pool.slots.remove
    with scheduling(f"sqlite:///{tmp_path}/db", catalog, lambda on_change: pool) as operations:
        job = operations.submit(REQUEST)
        running = pool.next()
        files[1].write_text("BLOCKS = [2]")
        catalog.refresh()
        wait_until(lambda: idle not in pool.slots, "the idle worker to go")
        assert (pool.slots, running.ended) == ([busy], False)
        operations.cancel(job.id)
        wait_until(lambda: not pool.slots, "the other to go")


def test_a_worker_that_a_broken_file_stopped_starts_as_soon_as_it_is_mended(catalog, files, monkeypatch):
    monkeypatch.setattr(supervisor, "_FIRST_RETRY_S", 1e4)
    worker = Mock(has_died=False, **{"slot.side_effect": [WorkerLost("it is broken"), Slot(CARD, None)]})
    with closing(supervisor.SupervisedPool(lambda: None, lambda: catalog.generation)) as pool:
        pool._add_gpu(0, "GPU 0", lambda: worker)
        assert "it is broken" in wait_until(lambda: pool.status().fault, "the fault")
        files[0].write_text(KERNEL)
        catalog.refresh()
        assert [slot.generation for slot in wait_until(lambda: pool.status().slots, "a worker")] == [1]


def test_there_must_be_something_to_follow():
    with pytest.raises(InvalidInput, match="--kernels"), serving(reload=True):
        pass


def test_the_next_job_and_lookups_use_the_edited_kernel(files, tmp_path):
    kernel, sizes = files
    with Server(tmp_path, kernels=[kernel], reload=True) as server:
        client = server.client

        def tuned():
            [result] = client.wait(client.tune("tiny", [{"n": 8}], trials=1).id).results
            return result

        def matches():
            return [client.best("tiny", {"n": n}).match for n in (8, 16)]

        first = tuned()
        assert (first.config["block"], matches()) == (1, ["exact", "nearest"])

        kernel.write_text(KERNEL + "oops")
        with pytest.raises(InvalidInput, match=r"NameError.*edited_kernel.py, line \d+"):
            tuned()
        assert matches() == ["exact", "nearest"]

        sizes.write_text("BLOCKS = [2, 1]")
        kernel.write_text(KERNEL.replace("out.copy_(x)", "out.copy_(x + 0)"))
        wait_until(lambda: matches() == ["stale", "stale"], "lookups to follow the edit")
        second = tuned()
        assert second.provenance.fingerprint != first.provenance.fingerprint
        assert matches() == ["exact", "nearest"]
    assert "Traceback" not in server.log
