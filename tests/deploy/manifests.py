"""examples/deploy, with no container engine and no cluster. It is slow, so .ci/run names it.

The Dockerfile's steps run in a folder that stands for the image's root. The manifests' commands and
probes then run from that folder, against a real server.
"""

import contextlib
import http.client
import json
import math
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import kubernetes_validate
import psutil
import pytest
import yaml

from echomq import App
from tools import debian
from tools.waiting import wait_until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "examples/deploy"


def documents(name):
    return [*yaml.safe_load_all((DEPLOY / name).read_text())]


[WORKER], [EXPORTER, SERVICE] = map(
    documents, ("kubernetes/worker.yaml", "kubernetes/metrics.yaml")
)
[KEDA], [KEDA_PROMETHEUS] = map(documents, ("kubernetes/keda.yaml", "keda-prometheus.yaml"))
POD = WORKER["spec"]["template"]["spec"]
[CONTAINER], [EXPORTING] = POD["containers"], EXPORTER["spec"]["template"]["spec"]["containers"]
OPTIONS = dict(arg.split("=") for arg in CONTAINER["args"] if "=" in arg)


def debian_program(name):
    debian.unpack(name)
    return debian.bin_folder(name) / name


class Image:
    def __init__(self, root):
        self.root, self.settings = root, {}
        path = [debian_program("tini").parent, Path(sys.executable).parent, os.environ["PATH"]]
        self.env = {**os.environ, "PATH": os.pathsep.join(map(str, path))}
        for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines():
            if line and not line.startswith("#"):
                self._step(*line.split(maxsplit=1))

    def inside(self, text):
        return re.sub(r"(?<![\w/])/(src|opt|app|tmp)\b", rf"{self.root}/\1", text)

    def _step(self, instruction, text):
        self.settings[instruction] = text
        if instruction == "COPY":
            *sources, target = shlex.split(self.inside(text))
            assert {f"!{source}" for source in sources} <= {*self._allowed()}
            for source in (ROOT / source for source in sources):
                if source.is_dir():
                    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
                else:
                    os.makedirs(target, exist_ok=True)
                    shutil.copy(source, target)
        elif instruction == "RUN" and not text.startswith("apt-get"):  # That one installs tini.
            subprocess.run(["sh", "-c", self.inside(text)], env=self.env, check=True)
        elif instruction == "ENV":
            name, value = self.inside(text).split("=")
            self.env[name] = value.replace(f"${name}", self.env[name])

    def _allowed(self):
        return (DEPLOY / "Dockerfile.dockerignore").read_text().split()

    def passes(self, command):
        return subprocess.run([*map(self.inside, command)], capture_output=True).returncode == 0

    def probe(self, kind):
        return self.passes(CONTAINER[f"{kind}Probe"]["exec"]["command"])

    def start(self, stack, args, url):
        command = [*json.loads(self.settings["ENTRYPOINT"]), *map(self.inside, args)]
        folder, env = self.inside(self.settings["WORKDIR"]), {**self.env, "ECHOMQ_URL": url}
        return start(stack, command, cwd=folder, env=env, stdout=subprocess.PIPE)


def start(stack, command, **options):
    def kill():
        if process.poll() is None:  # tini gives its child a process group of its own.
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    process = stack.enter_context(subprocess.Popen(command, process_group=0, **options))
    stack.callback(kill)
    return process


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"))


@pytest.fixture
def stack(image):
    shutil.rmtree(image.inside("/tmp"), ignore_errors=True)
    with contextlib.ExitStack() as stack:
        yield stack


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        with contextlib.suppress(ConnectionError):
            connection.request("GET", path)
            if (reply := connection.getresponse()).status == 200:
                return json.load(reply)
        return None


def nap(app):
    return app.task(lambda seconds: None, name="nap")


@pytest.mark.parametrize("manifest", [WORKER, EXPORTER, SERVICE])
def test_a_manifest_fits_the_kubernetes_schema(manifest):
    version = kubernetes_validate.utils.latest_version()
    kubernetes_validate.validate(manifest, version, strict=True)
    misspelled = {**manifest, "spec": {**manifest["spec"], "replica": 1}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelled, version, strict=True)


def test_the_manifests_agree_with_each_other(image):
    assert POD["terminationGracePeriodSeconds"] >= int(OPTIONS["--grace"]) + 5
    assert int(image.settings["USER"].split(":")[0]) > 0
    for scaled, field in ((KEDA, "targetValue"), (KEDA_PROMETHEUS, "threshold")):
        assert scaled["spec"]["scaleTargetRef"]["name"] == WORKER["metadata"]["name"]
        assert scaled["spec"]["triggers"][0]["metadata"][field] == OPTIONS["--concurrency"]
    url = urlsplit(KEDA["spec"]["triggers"][0]["metadata"]["url"])
    assert url.hostname.split(".")[0] == SERVICE["metadata"]["name"]
    assert SERVICE["spec"]["selector"] == EXPORTER["spec"]["template"]["metadata"]["labels"]
    assert url.port == SERVICE["spec"]["ports"][0]["port"] == EXPORTING["ports"][0]["containerPort"]
    assert f"--port={url.port}" in EXPORTING["args"]


def test_the_images_own_command_is_healthy_and_finishes_its_job_at_sigterm(image, stack, app, url):
    check = json.loads(image.settings["HEALTHCHECK"].partition("CMD")[2])
    assert not image.passes(check)
    process = image.start(stack, json.loads(image.settings["CMD"]), url)
    wait_until(lambda: image.passes(check), "the health check to pass")
    handle = nap(app).enqueue(2.0)
    assert process.stdout.readline() == b"sleeping for 2.0 s\n"
    process.terminate()
    assert (process.wait(30), handle.result(30)) == (0, 2)


def test_an_outage_fails_only_readiness_and_a_freeze_fails_liveness(image, stack, own_server):
    own_server.stop()
    process = image.start(stack, CONTAINER["args"], own_server.url)
    wait_until(lambda: image.probe("startup"), "the startup probe to pass")
    assert not image.probe("readiness")
    own_server.start()
    wait_until(lambda: image.probe("readiness"), "the readiness probe to pass")
    own_server.kill()
    wait_until(lambda: not image.probe("readiness"), "the readiness probe to fail")
    assert image.probe("liveness")
    psutil.Process(process.pid).children()[0].suspend()
    wait_until(lambda: not image.probe("liveness"), "the liveness probe to fail")


def test_both_scalers_read_the_demand_from_zero_workers(image, stack, own_server, tmp_path):
    port, prometheus = free_port(), free_port()
    args = [*EXPORTING["args"], "--host=127.0.0.1", f"--port={port}"]  # The last ones count.
    image.start(stack, args, f"{own_server.url}?timeout=0.2")
    scrape = {"job_name": "echomq", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    listen = f"--web.listen-address=127.0.0.1:{prometheus}"
    start(stack, [debian_program("prometheus"), *flags, listen], cwd=tmp_path)
    direct, queried = (each["spec"]["triggers"][0]["metadata"] for each in (KEDA, KEDA_PROMETHEUS))

    def pods():
        """As each trigger would ask for, or None if it has no figure."""
        url = urlsplit(direct["url"])
        found = get(port, f"{url.path}?{url.query}")
        reply = get(prometheus, f"/api/v1/query?{urlencode({'query': queried['query']})}")
        samples = reply["data"]["result"] if reply else []
        return (
            found and math.ceil(found[direct["valueLocation"]] / int(direct["targetValue"])),
            math.ceil(int(samples[0]["value"][1]) / int(queried["threshold"])) if samples else None,
        )

    wait_until(lambda: pods() == (0, 0), "no pods for a queue that was never used")
    with App(own_server.url) as app:
        task = nap(app)
        app.enqueue_many([task.using(delay=0.1).prepare(0) for _ in range(50)])
        wait_until(lambda: pods() == (4, 4), "four pods for 50 jobs that fell due")
        app.queue().limit(rate="1/h")
        wait_until(lambda: pods() == (1, 1), "one pod under the rate")
        image.start(stack, CONTAINER["args"], own_server.url)
        wait_until(lambda: pods() == (0, 0), "no pods once the rate is used up")
        assert app.queue().counts().pending == 49
    own_server.kill()
    wait_until(lambda: pods() == (None, None), "no figure in an outage")
