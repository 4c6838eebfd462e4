"""Every Python example in the README and the docs runs, against a throwaway server.

A page's `python` blocks are one script, in order. A comment just before a block changes that:

    <!-- file: tasks.py -->   the block is saved under that name, beside the script
    <!-- append: tasks.py --> the block is added to the end of that file
    <!-- worker -->           the `sh` block is started first, and stopped when the script ends
    <!-- run -->              the `sh` block is run at that point of the script, and must succeed
    <!-- excerpt -->          the block is from a program that is tested elsewhere: it is compiled
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([^\n]+) -->\n)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#]*)(?:#([^)]+))?\)")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def assemble(page, folder):
    script, workers = [], []
    for note, language, code in BLOCK.findall(page.read_text()):
        if note.startswith("file: "):
            file = folder / note.removeprefix("file: ")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code)
        elif note.startswith("append: "):
            file = folder / note.removeprefix("append: ")
            file.write_text(f"{file.read_text()}\n\n{code}")
        elif note == "worker":
            workers.append(code)
        elif note == "run":
            script.append(f"__import__('subprocess').run(['sh', '-ec', {code!r}], check=True)\n")
        elif note == "excerpt":
            compile(code, page.name, "exec")
        elif language == "python":
            script.append(code)
    return "\n".join(script), workers


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=name_of
)
def test_the_examples_run(page, url, tmp_path):
    script, workers = assemble(page, tmp_path)
    (tmp_path / "example.py").write_text(script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": {**os.environ, "ECHOMQ_URL": url, "PATH": path}}
    with contextlib.ExitStack() as stack:
        for command in workers:
            worker = subprocess.Popen(["sh", "-ec", command], process_group=0, **options)
            stack.enter_context(worker)
            stack.callback(os.killpg, worker.pid, signal.SIGTERM)
        run = subprocess.run([sys.executable, "example.py"], timeout=60, **options)
    assert run.returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    for target, anchor in LINK.findall(BLOCK.sub("", page.read_text())):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)$", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
