"""Recorded jobs, from the script that writes them to a new database that answers from them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.services.server import SUPPORT

from warptune import InvalidInput
from warptune._shipped import JobFiles, shipped_jobs
from warptune.db.shipped import read_job, write_job
from warptune.kernels.core.problems import parse_problem
from warptune.service.operations import Operations
from warptune.service.operations.catalog import Catalog, keyed
from warptune.service.scheduler.modes import standalone

KERNEL = """
from support.kernels.tiny import Tiny as _Tiny

class Suited(_Tiny):
    name = "suited"

    def space(self, problem, device):
        return {"block": [1, 2, 4, 8], "unroll": list(range(10))}

    def suites(self):
        return {"first": [{"n": 8}, {"n": 16}], "second": [{"n": 24}], "selftest": [{"n": 1}]}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("shipped")
    (made / "suited.py").write_text(f"import sys\nsys.path.append({str(SUPPORT.parent)!r})\n{KERNEL}")
    options = f"--db=sqlite:///{made}/tuning.db", f"--folder={made}", "--kernel=suited", f"--kernels={made}/suited.py"
    subprocess.run([sys.executable, SUPPORT.parents[1] / "benchmarks/ship.py", *options, "--seconds=60"], check=True)
    return made


@pytest.fixture
def kernels(folder, monkeypatch):
    monkeypatch.setenv("WARPTUNE_SHIPPED", str(folder))
    return [str(folder / "suited.py")]


def test_a_new_database_shows_them_once_however_many_open_it(kernels, database_url):
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: Operations(database_url).database.close(), range(3)))
    with Operations(database_url, kernels) as service:
        second, first = service.jobs()
        assert (first.shipped, first.state, len(first.results)) == (True, "succeeded", 2)
        assert [progress.trials for progress in first.progress] == [40, 40]
        assert len(list(service.trials(first.id))) == 80
        assert len(list(service.trials(second.id))) in (32, 33)
        assert second.progress[0].trials == 40  # Those left out of the sample count too.
        answer = service.best("suited", {"n": 16})
        assert (answer.match, answer.result.source) == ("exact", "shipped")


def test_they_never_displace_a_tuned_result_and_a_later_release_displaces_them(folder, kernels, tmp_path, monkeypatch):
    db = f"sqlite:///{tmp_path}/own.db"
    with standalone(db, kernels) as service:
        [own] = service.wait(service.tune("suited", [{"n": 8}], trials=2).id).results
    job, results = read_job(JobFiles.named(folder, "suited-first"))
    for result in results:
        result.provenance.measured_at = own.provenance.measured_at.replace(year=own.provenance.measured_at.year + 1)
    write_job(tmp_path, "suited-first", job.model_copy(update={"finished_at": own.provenance.measured_at}), results)
    monkeypatch.setenv("WARPTUNE_SHIPPED", str(tmp_path))
    with Operations(db, kernels) as service:
        assert service.best("suited", {"n": 8}).result == own
        assert service.best("suited", {"n": 16}).result.provenance == results[1].provenance


def test_an_import_does_not_make_them_the_users_own(kernels, tmp_path, monkeypatch):
    with Operations(f"sqlite:///{tmp_path}/old.db", kernels) as service:
        exported = list(service.results(winners=True))
    monkeypatch.setenv("WARPTUNE_SHIPPED", "none")
    with Operations(f"sqlite:///{tmp_path}/new.db", kernels) as service:
        assert [each.result.source for each in service.publish_all(exported, imported=True)] == ["shipped"] * 3


def test_a_damaged_file_and_a_missing_folder_are_named(tmp_path, monkeypatch):
    for file in JobFiles.named(tmp_path, "broken"):
        file.write_text("?")
    for chosen, named in ((tmp_path, "broken"), (tmp_path / "absent", "WARPTUNE_SHIPPED")):
        monkeypatch.setenv("WARPTUNE_SHIPPED", str(chosen))
        with pytest.raises(InvalidInput, match=named):
            Operations(f"sqlite:///{tmp_path}/new.db")


def test_recorded_keys_are_the_kernels_own(kernels, monkeypatch):
    catalog, written = Catalog(kernels), shipped_jobs()
    monkeypatch.delenv("WARPTUNE_SHIPPED")
    for files in (*shipped_jobs(), *written):
        for task in read_job(files)[0].tasks:
            kernel = catalog.get(task.problem.kernel)
            today = keyed(kernel, parse_problem(kernel, task.problem.fields))
            assert (task.problem.digest, task.problem.family) == (today.digest, today.family)


@pytest.mark.parametrize("kernel", ["matmul", "scaled_matmul", "grouped_matmul", "attention"])
def test_the_packages_own_answer_for_every_suite(kernel, tmp_path, monkeypatch):
    """A kernel's edit makes them stale, which only a GPU can mend. They must stay legal."""
    monkeypatch.delenv("WARPTUNE_SHIPPED")
    device = read_job(shipped_jobs()[0])[1][0].device
    with Operations(f"sqlite:///{tmp_path}/new.db") as service:
        suites = service.kernel(kernel).suites
        measured_by = list({result.provenance.fingerprint for result in service.results(kernel=kernel)})
        for problem in (problem for name in suites.keys() - {"selftest", "drawn"} for problem in suites[name]):
            # As the code that measured them would ask. For today's, a cost model may prefer its own choice.
            result = service.best(kernel, problem, device=device, fingerprints=measured_by).result
            assert result.source == "shipped"
            assert problem.items() <= result.problem.items()
