"""Commands at the bounds that keep each of them short."""

import pytest

from echomq import model
from echomq.model import Options, Page, Scope, Verdict
from echomq.model.job import FOREVER, SECOND
from echomq.model.tuning import BATCH, BYTES, MAX_VERSIONS

LEASE = 60 * SECOND


@pytest.fixture
def run(world):
    return lambda command: world.tap.run("jobs", command)


def claim(run, want, prefetch=0):
    return run(model.Exchange(want=want, prefetch=prefetch, lease=LEASE)).jobs


def test_a_page_of_no_jobs_is_empty(run):
    run(model.Enqueue([(Options(), [b"x"])]))
    assert run(model.List(model.State.PENDING, 0, 0)) == []


def test_a_page_of_records_ends_once_it_has_enough_bytes(run):
    run(model.Enqueue([(Options(), [b"x"])]))
    [job] = claim(run, 1)
    for name in "abc":
        run(model.SaveRecords([model.Record(job.id, job.attempts, name, bytes(BYTES // 2))]))
    assert [name for name, _ in run(model.Records(job.id))] == ["a", "b"]
    assert [name for name, _ in run(model.Records(job.id, 2))] == ["c"]


def test_a_job_that_can_expire_is_claimed_but_never_prefetched(run):
    run(model.Enqueue([(Options(expires_in=LEASE), [b"1", b"2"]), (Options(), [b"3"])]))
    assert [job.payload for job in claim(run, 1, prefetch=5)] == [b"1"]
    assert [job.payload for job in claim(run, 1, prefetch=5)] == [b"2", b"3"]


def test_a_new_default_limit_binds_the_groups_that_its_sweep_has_not_reached(run):
    groups = [f"g{n:04}" for n in range(BATCH + 4)]
    for half in (groups[::2], groups[1::2]):
        run(model.Enqueue([(Options(group=group), [b"x"]) for group in half]))
        run(model.Enqueue([(Options(group=group), [b"y"]) for group in half]))
    assert {job.group for job in claim(run, BATCH) + claim(run, 4)} == set(groups)
    run(model.Limit(Scope.GROUPS, {"concurrency": 1}))
    assert claim(run, 10) == []


def test_links_for_a_member_that_has_gone_are_refused(run):
    [id] = run(model.Mint(1))
    member = model.Member(id, Options(), None, [Page("jobs", (id,))])
    assert run(model.Stage("jobs", FOREVER, [member])) is Verdict.GONE


def test_a_message_batch_ends_once_it_names_enough_jobs(run):
    gate, *ids = run(model.Mint(BATCH // 2 + 1))
    run(model.Gate(gate, [Page("other", tuple(ids))] * 3, LEASE))
    run(model.Commit(gate))
    first = run(model.Relay({})).messages
    rest = run(model.Relay({"other": first[-1].number})).messages
    assert (len(first), len(rest)) == (2, 1)


def test_an_app_forgets_its_oldest_version_which_then_counts_as_new(run):
    def version_after_heartbeat(version):
        run(model.Heartbeat(f"worker {version}", LEASE, version=f"v{version}"))
        return run(model.Apps()).apps[0].declared.version

    for version in range(MAX_VERSIONS + 1):
        version_after_heartbeat(version)
    assert version_after_heartbeat(1) == f"v{MAX_VERSIONS}"
    assert version_after_heartbeat(0) == "v0"
