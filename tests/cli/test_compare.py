import pytest
from support.cases.samples import foreign_result
from support.services.command import Command

from warptune.errors import InvalidInput

OLD, NEW = "device=Old card, rev 2,triton=3.6.0", "device=new_card"


@pytest.fixture(scope="module", autouse=True)
def published(service):
    for device, times in {"Old card, rev 2": [10, 10, 10, 10], "New card": [12.5, 10.1, 5]}.items():
        for size, time_us in enumerate(times):
            service.client.publish(foreign_result(device, size=size, time_us=time_us, baselines={"vendor": 10}))


def test_the_table_and_the_document_give_each_verdict_on_a_service_and_on_a_database(service, remote, tmp_path):
    found = remote.json("compare", OLD, NEW, "--fail-slower=20")
    verdicts = [("slower", -0.2), ("level", -0.01), ("faster", 1.0), ("only_a", None)]
    assert [(pair["verdict"], pair["change"]) for pair in found["items"]] == verdicts
    ended = Command(tmp_path, f"--db={service.db}")("compare", OLD, NEW, "--fail-slower=19.9", status=1)
    assert "1 slower, 1 within noise, 1 faster, 1 only in A." in ended.stdout
    assert ended.stderr.endswith("on 1 of 3 problems:\n  triton:model.scale size=0: -20.0%\n")


def test_a_check_that_judges_nothing_fails(remote):
    assert "nothing was judged" in remote("compare", NEW, NEW, "--fail-slower=5", status=1).stderr


def test_pages_add_up(service):
    first = service.client.compare(OLD, NEW, limit=3)
    second = service.client.compare(OLD, NEW, limit=3, cursor=first.next)
    assert (first.items + second.items, second.next) == (service.client.compare(OLD, NEW).items, None)


@pytest.mark.parametrize("side", ["7", "job=", "jb=7", "job=1,job=2", "job=99999", "device=none", f"{NEW},date=May"])
def test_a_bad_side_is_named(service, side):
    with pytest.raises(InvalidInput, match="side B: "):
        service.client.compare(OLD, side)
