"""The environment of each peer and each earlier commit: installing it, and running inside it."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from benchmarks import restate
from benchmarks.errors import BenchmarkError
from benchmarks.systems import ECHOMQ, System

ROOT = Path(__file__).resolve().parent.parent
_INSTALL_TIMEOUT = 600
# Such variables would override an adapter's settings, down to which server it talks to.
_OVERRIDES = ("ECHOMQ_", "CELERY_", "CAULI_", "MAYU_", "DBOS_", "RESTATE_")
_FIND_SOURCES = """
import echomq, importlib.resources
print(echomq.__file__, importlib.resources.files("echomq.lua").joinpath("lib"), sep="\\n")
"""


def at_revision(revision: str) -> System:
    """EchoMQ as it was at any revision that git knows."""
    try:
        commit = _run("git", "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except BenchmarkError:
        raise BenchmarkError(f"git knows no commit {revision!r} in {ROOT}") from None
    name, title = f"echomq@{revision}", f"EchoMQ at {revision}"
    return replace(ECHOMQ, name=name, title=title, packages=("echomq[dev]",), commit=commit)


def is_installed(system: System) -> bool:
    stamp = _stamp(system)
    if not system.packages:
        return True
    runnable = system.runtime == "node" or Path(_python(system)).exists()
    return runnable and stamp.exists() and stamp.read_text() == _recipe(system)


def install(system: System) -> None:
    home = _home(system)
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    if system.runtime == "node":
        _install_from_npm(home, system.packages)
    else:
        _run(sys.executable, "-m", "venv", str(home))
        wanted = _export(system) if system.commit else system.packages
        _run(_python(system), "-m", "pip", "install", "--quiet", *wanted)
    if system.store == "restate":
        _install_from_npm(home, (restate.PACKAGE,))
    if system.commit:
        _check_sources(system)
    _stamp(system).write_text(_recipe(system))


def _install_from_npm(home: Path, packages: tuple[str, ...]) -> None:
    options = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
    _run("npm", "install", "--prefix", str(home), *options, *packages)


def _export(system: System) -> tuple[str, ...]:
    """Take a commit out of git, and give pip's arguments for it."""
    archive, pins = _home(system) / "echomq.tar", _home(system) / "constraints.txt"
    _run("git", "archive", "--prefix=echomq/", f"--output={archive}", system.commit)
    pins.write_text("\n".join(_pins(system)))
    return "--constraint", str(pins), f"{archive}[dev]"


def _check_sources(system: System) -> None:
    for source in _run(_python(system), "-c", _FIND_SOURCES, inside=system).splitlines():
        if not Path(source).is_relative_to(_home(system)):
            raise BenchmarkError(f"{system.title} would use {source}, which is not its own")


def folder(system: System) -> Path:
    """Where its processes run, and find the harness."""
    if not system.commit:
        return ROOT
    # Today's harness without the checkout, whose `echomq` would hide the commit's own.
    harness = ROOT / ".cache" / "bench-harness"
    harness.mkdir(parents=True, exist_ok=True)
    for name in ("benchmarks", "tools"):
        if not (harness / name).is_symlink():
            (harness / name).symlink_to(ROOT / name)
    return harness


def scenario_command(system: System, *arguments: str) -> list[str]:
    return [_python(system), "-m", "benchmarks.child.scenario", *arguments]


def command(system: System, role: str) -> list[str]:
    if system.runtime == "node":
        return ["node", str(ROOT / "benchmarks" / "adapters" / f"{system.adapter}.cjs"), role]
    return [_python(system), "-m", "benchmarks.child", system.adapter, role]


def variables(system: System) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OVERRIDES)}
    paths = {"PYTHONPATH": folder(system), "NODE_PATH": node_modules(system)}
    return inherited | {name: str(path) for name, path in paths.items()}


def node_modules(system: System) -> Path:
    return _home(system) / "node_modules"


def _home(system: System) -> Path:
    version = "{}.{}".format(*sys.version_info) if system.runtime == "python" else ""
    cache = (ROOT / ".cache" / "bench").resolve()  # Checkouts may share it through a link.
    return cache / f"{system.runtime}{version}-{system.commit or system.adapter}"


def _python(system: System) -> str:
    return str(_home(system) / "bin" / "python") if system.packages else sys.executable


def _stamp(system: System) -> Path:
    return _home(system) / "installed.txt"


def _recipe(system: System) -> str:
    # Peers must run on the same interpreter as EchoMQ, so a new one means a new install.
    server = [restate.PACKAGE] if system.store == "restate" else []
    return "\n".join((sys.version, *system.packages, *server, *_pins(system)))


def _pins(system: System) -> list[str]:
    """A commit gets the working tree's versions of its dependencies, so only EchoMQ differs."""
    if not system.commit:
        return []
    return sorted({f"{it.name}=={it.version}" for it in distributions() if it.name != "echomq"})


def _run(*arguments: str, inside: System = ECHOMQ) -> str:
    try:
        done = subprocess.run(
            arguments,
            cwd=folder(inside),
            env=variables(inside) if inside.commit else None,
            capture_output=True,
            text=True,
            timeout=_INSTALL_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BenchmarkError(f"could not run {arguments[0]}: {error}") from error
    if done.returncode:
        raise BenchmarkError(f"{' '.join(arguments)} failed:\n{done.stderr[-2000:]}")
    return done.stdout.strip()
