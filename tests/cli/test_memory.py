"""What `stats` and `doctor` say that memory goes to."""

import pytest

from echomq import connect, inspection, model
from echomq.queue.needs import Need, write_needs
from tests.contract.moves import traceback_of
from tools.servers import Server

JOBS = 250  # More than are sampled, and within one exchange.


def run(queue, command):
    return queue.backend.run(queue.name, command)


def claimed(queue, **options):
    queue.enqueue_many([b"job"] * JOBS, **options)
    return queue.claim_many(JOBS, lease=600)


def waiting(queue):
    queue.enqueue_many([bytes(200_000 if n % 1000 == 7 else 30) for n in range(4000)])


def keyed(queue):
    for n in range(0, 2000, 50):
        needs = (write_needs([Need("provider", f"tenant-{n + m}")])[0] for m in range(50))
        run(queue, model.Enqueue([(model.Options(needs=each), [b"job"]) for each in needs]))


def kept(queue):
    run(queue, model.Exchange([(job.id, 1, bytes(4000)) for job in claimed(queue, keep=600)]))


def dead(queue):
    failure = model.NackKind.DIE, 0, "Refused", traceback_of("Refused")
    for _ in range(6):
        run(queue, model.Exchange(nacks=[model.Nack(j.id, 1, *failure) for j in claimed(queue)]))


def steps(queue):
    for job in claimed(queue):
        run(queue, model.SaveRecords([model.Record(job.id, 1, "step:load", bytes(5000))]))


def streams(queue):
    for job in claimed(queue):
        parts = [model.Part(job.id, 1, model.Channel.STREAM, n, 1, bytes(900)) for n in range(14)]
        run(queue, model.Append(parts))


FILLERS = [waiting, keyed, kept, dead, steps, streams]


def test_each_part_is_near_what_its_keys_take(own_server):
    with connect(own_server.url) as bus:
        for fill in FILLERS:
            part = fill.__name__
            fill(bus.queue(part))
            keys = own_server.call("KEYS", f"*{{{part}}}*")
            real = sum(own_server.call("MEMORY", "USAGE", key, "SAMPLES", 0) for key in keys)
            memory = inspection.queue_memory(bus.queue(part))
            assert memory.total == pytest.approx(real, rel=0.15), part
            assert getattr(memory, part.replace("keyed", "waiting")) > 0.9 * memory.total, part


def test_a_full_server_shows_its_queues_and_what_is_not_theirs(cli, own_server):
    with connect(own_server.url) as bus:
        dead(bus.queue("mail"))
        kept(bus.queue("reports"))
    own_server.call("SET", "another-program", bytes(3 << 20))
    own_server.call("CONFIG", "SET", "maxmemory", "4mb")
    url = f"--url {own_server.url}"
    [mail] = cli.json(f"stats -q mail {url}")
    server = mail["memory"]["server"]
    assert server["limit"] == 4 << 20 < server["used"]
    assert server["used"] - server["other"] == pytest.approx(
        mail["memory"]["dead"] + 2**20, rel=0.1
    )
    assert (server["budget"], server["budget_used"]) == ((4 << 20) // 10, JOBS * 4203)
    shown = cli(f"stats {url}").stdout
    assert "of 4 MiB: about" in shown
    assert "kept outcomes take 1 MiB of their budget of 410 KiB" in shown
    findings = cli.json(f"doctor {url}", code=1)["findings"]
    usage = {f["subject"]: f for f in findings if f["check"] == "usage"}
    assert (usage["mail"]["level"], usage["reports"]["level"]) == ("warn", "ok")
    assert "echomq limit mail --dead-count" in usage["mail"]["advice"]
    assert usage["reports"]["text"].startswith("kept outcomes 1")


def test_a_host_with_no_memory_or_config_command_still_gets_an_estimate(cli):
    with Server(config='rename-command MEMORY ""\nrename-command CONFIG ""') as server:
        with connect(server.url) as bus:
            kept(bus.queue())
        [queue] = cli.json(f"stats --url {server.url}")
        assert not queue["memory"]["measured"]
        assert queue["memory"]["kept"] == pytest.approx(JOBS * 4300, rel=0.1)
        for command in ("stats", "doctor"):
            assert "with no MEMORY USAGE" in cli(f"{command} --url {server.url}").stdout
