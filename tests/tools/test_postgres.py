import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import psutil
import psycopg
import pytest

from tools.postgres import Postgres
from tools.waiting import wait_until

ROOT = Path(__file__).parents[2]


def shared_memory_of(folder):
    return (folder / "data/postmaster.pid").read_text().splitlines()[6].split()[1]


def is_allocated(shared_memory):
    listing = subprocess.run(["ipcs", "-m"], capture_output=True, text=True, check=True).stdout
    return any(line.split()[1:2] == [shared_memory] for line in listing.splitlines())


def test_a_kill_keeps_what_was_committed_and_leaves_nothing_behind():
    with Postgres() as postgres:
        url = postgres.create_database()
        with psycopg.connect(url) as connection:
            connection.execute("CREATE TABLE orders AS SELECT 1")
            connection.commit()
            connection.execute("INSERT INTO orders VALUES (2)")
            processes = psutil.Process(postgres.pid).children()
            shared_memory = shared_memory_of(postgres.folder)
            assert is_allocated(shared_memory)
            postgres.kill()
            with pytest.raises(psycopg.OperationalError):
                connection.commit()
        assert not any(process.is_running() for process in processes)
        assert not is_allocated(shared_memory)

        postgres.start()
        assert "automatic recovery" in postgres.log()
        with psycopg.connect(url) as connection:
            assert connection.execute("SELECT * FROM orders").fetchall() == [(1,)]
    assert not postgres.folder.exists()


def test_it_ends_with_the_process_that_started_it():
    program = "from tools.postgres import Postgres; print(Postgres().start().folder); input()"
    command = [sys.executable, "-uc", program]
    with subprocess.Popen(command, cwd=ROOT, stdin=PIPE, stdout=PIPE, text=True) as owner:
        folder = Path(owner.stdout.readline().strip())
        shared_memory = shared_memory_of(folder)
        owner.kill()
    wait_until(lambda: not (folder / "data/postmaster.pid").exists(), "PostgreSQL to end")
    assert not is_allocated(shared_memory)
    shutil.rmtree(folder)
