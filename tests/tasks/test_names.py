"""Default names, for modules in folders with no `__init__.py`."""

import json
import os
import subprocess
import sys

import pytest

from echomq import JobFailed, gather

TASKS = """
import dataclasses, os
from shared import app

@dataclasses.dataclass
class Order:
    def owner(self):
        return "FOLDER"

@app.task(queue=os.environ.get("FOLDER_QUEUE", "default"), unique=True)
def cleanup(order: Order | None = None):
    return order.owner() if order else "FOLDER"

if __name__ == "__main__":
    print(cleanup.enqueue(Order()).id)
"""
BOTH = "import billing.tasks, mail.tasks"


@pytest.fixture
def python(tmp_path, url):
    (tmp_path / "shared.py").write_text(f"import echomq\napp = echomq.App({url!r})")
    for folder in ("billing", "mail"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "tasks.py").write_text(TASKS.replace("FOLDER", folder))

    def python(*args, cwd=".", **env):
        env = {**os.environ, "PYTHONPATH": str(tmp_path), **env}
        command = [sys.executable, *args]
        return subprocess.check_output(command, cwd=tmp_path / cwd, env=env, text=True).split()

    return python


def work(imports):
    return "-c", f"{imports}; import echomq, shared; echomq.Worker(shared.app).run(burst=True)"


def short(app, queue="default"):
    payload = json.dumps(["tasks.cleanup", [], {}]).encode()
    return app.handle(app.queue(queue).enqueue(payload, keep=60).id)


def test_two_folders_give_two_names_however_they_are_imported(app, python):
    send = "for m in billing, mail: t = m.tasks.cleanup; print(t.name, t.enqueue().id)"
    billing, one, mail, other = python("-c", f"{BOTH}\n{send}")
    assert (billing, mail) == ("billing.tasks.cleanup", "mail.tasks.cleanup")
    ids = [one, other, *python("mail/tasks.py"), *python("-m", "billing.tasks")]
    python(*work(BOTH))
    assert gather(map(app.handle, ids), 0) == ["billing", "mail", "mail", "billing"]


def test_a_worker_runs_its_own_folders_jobs_and_no_others(app, python, tmp_path):
    billing, mail = (app.handle(*python("-m", f"{name}.tasks")) for name in ("billing", "mail"))
    old = short(app)
    (tmp_path / "billing/shared.py").write_text((tmp_path / "shared.py").read_text())
    python(*work("import tasks"), cwd="billing", PYTHONPATH="")
    assert gather([billing, old], 0) == ["billing"] * 2
    assert "does not know the task 'mail.tasks.cleanup'" in mail.status().last_error


def test_a_short_name_is_told_apart_by_its_queue(app, python):
    handles = [short(app), short(app, "mail"), short(app)]
    python(*work(BOTH), mail_QUEUE="mail")
    assert gather(handles, 0) == ["billing", "mail", "billing"]


def test_a_short_name_that_fits_two_tasks_runs_neither_until_one_is_given_it(app, python, tmp_path):
    old = short(app)
    python(*work(BOTH))
    with pytest.raises(JobFailed, match=r"could be billing\.tasks\.cleanup or mail\.tasks\."):
        old.result(0)
    [new] = python("-m", "mail.tasks")
    file = tmp_path / "mail/tasks.py"
    file.write_text(file.read_text().replace("unique=True", "name='tasks.cleanup'"))
    old.replay()
    python(*work(BOTH))
    assert gather([old, app.handle(new)], 0) == ["mail", "mail"]


def test_classes_of_one_name_in_two_folders_keep_apart(python):
    program = f"""{BOTH}
from shared import app
orders = [app.register(m.tasks.Order)() for m in (billing, mail)]
print(*(order.owner() for order in app.codec.decode(app.codec.encode(orders))))
"""
    assert python("-c", program) == ["billing", "mail"]


def test_a_second_import_under_another_name_declares_nothing_more(python):
    program = "import sys, mail.tasks, shared; sys.path.append('mail'); import tasks"
    assert python("-c", f"{program}; print(*shared.app.tasks)") == ["mail.tasks.cleanup"]


def test_a_script_that_is_also_imported_may_declare_a_bound_method(python, tmp_path):
    (tmp_path / "post.py").write_text(
        "from shared import app\nclass Mailer:\n    def send(self): ...\n"
        "app.task(Mailer().send)\nimport post\nprint(*app.tasks)"
    )
    assert python("post.py") == ["post.Mailer.send"] * 2
