import os
import pty
import select
import subprocess
import termios

import pytest

from echomq import connect
from tools.servers import Server
from tools.waiting import wait_until

ENV = {"TERM": "xterm", "COLUMNS": "100", "LINES": "24"}


class Terminal:
    def __init__(self):
        self.keyboard, self.device = pty.openpty()
        self._seen = b""

    def expect(self, text):
        def has_come():
            while select.select([self.keyboard], [], [], 0)[0]:
                self._seen += os.read(self.keyboard, 65536)
            return text.encode() in self._seen

        wait_until(has_come, repr(text))
        self._seen = self._seen.partition(text.encode())[2]


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    os.close(terminal.keyboard)
    os.close(terminal.device)


def test_top_follows_the_queue_outlives_an_outage_and_restores_the_terminal(cli, terminal):
    before = termios.tcgetattr(terminal.device)
    with Server() as server, connect(server.url) as bus:
        line = f"top -i 0.1 --url {server.url}?timeout=0.2"
        process = cli.start(line, ENV, stdin=terminal.device, stdout=terminal.device)
        terminal.expect("0 pending")
        bus.queue().enqueue_many([b"x"] * 7)
        terminal.expect("7 pending")
        server.kill()
        terminal.expect("Stale since")
        server.start()
        terminal.expect("0 pending")
        os.write(terminal.keyboard, b"q")
        terminal.expect("\x1b[?1049l")  # It leaves the alternate screen.
        assert process.wait(30) == 0
    assert termios.tcgetattr(terminal.device) == before


def test_a_file_shows_a_progress_bar_and_keeps_standard_output_for_ids(cli, terminal, tmp_path):
    (file := tmp_path / "jobs.jsonl").write_text("[1]\n" * 1000)
    process = cli.start(f"enqueue t -f {file}", ENV, stdout=subprocess.PIPE, stderr=terminal.device)
    terminal.expect("1000/1000")
    assert len(process.communicate()[0].split()) == 1000


@pytest.mark.parametrize("verb", ["cancel", "remove"])
def test_a_script_that_names_ids_is_not_stopped_by_a_question(cli, app, echo, terminal, verb):
    first = echo.prepare(1)
    id = app.enqueue_many([first, echo.using(after=first).prepare(2)])[0].id
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
    assert cli.start(f"{verb} {id}", ENV, **streams).wait(10) == 0
