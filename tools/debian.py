"""Unpack a server from the machine's own apt mirror, without root or any change to the system."""

import fcntl
import platform
import re
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(__file__).resolve().parent.parent / ".cache"

_PROGRAMS = ("prometheus", "tini")  # Each is one package, and needs only the C library.
_LIBRARIES = ("libjemalloc2", "liblzf1", "libatomic1")
# What PostgreSQL's package asks for and the tests can do without: a JIT compiler, Perl, other
# programs, and the C library, which the machine has.
_NOT_FOR_POSTGRESQL = re.compile(r"lib(llvm|z3|perl|c6|c-)|(?!lib|postgresql-(client-)?\d)")

# The launcher finds the unpacked libraries, so callers need no special environment.
_LAUNCHER = """\
#!/bin/sh
root=$(dirname "$0")/..
LD_LIBRARY_PATH="$root/{libraries}:$root/lib/{libraries.name}" exec {loader}"$root/{program}" "$@"
"""


class UnpackFailed(RuntimeError):
    """The packages could not be fetched or unpacked."""


def bin_folder(flavor: str, newest: bool = False) -> Path:
    """Tell where `unpack` puts the programs of a server, or of one of `_PROGRAMS`."""
    return CACHE / f"{'newest-' if newest else ''}{flavor}-{platform.machine()}" / "bin"


def unpack(flavor: str, newest: bool = False) -> None:
    """Fill `bin_folder`, unless this or another process already has.

    The `newest` server is from the distribution's next release, with that release's own libraries.
    """
    target = bin_folder(flavor, newest).parent
    CACHE.mkdir(exist_ok=True)
    with (CACHE / f"{flavor}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            return
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            work = Path(scratch)
            root = work / "root"
            for package in _download(work, flavor, newest):
                _run("dpkg", "-x", str(package), str(root))
            if flavor in _PROGRAMS:
                (root / "bin").symlink_to("usr/bin")
            else:
                _write_launchers(root, flavor)
            root.rename(target)  # In one step, so an interrupted run leaves no half of a server.


def _download(work: Path, flavor: str, newest: bool) -> list[Path]:
    (work / "lists" / "partial").mkdir(parents=True)
    (work / "no-parts").mkdir()
    (work / "sources.list").write_text(_sources(newest))
    apt_get = (
        "apt-get",
        f"-oDir::Etc::SourceList={work / 'sources.list'}",
        f"-oDir::Etc::SourceParts={work / 'no-parts'}",
        f"-oDir::State::Lists={work / 'lists'}",
        f"-oDir::Cache={work}",
        "-oAcquire::Languages=none",
    )
    try:
        _run(*apt_get, "update")
    except UnpackFailed:
        # A mirror may lack one of the suites and still have the packages.
        if not any((work / "lists").glob("*Packages*")):
            raise
    # Told that nothing is installed, apt finds all that the server depends on.
    (work / "archives" / "partial").mkdir(parents=True)
    (work / "status").touch()
    install = f"-oDir::State::status={work / 'status'}", "install", "--no-install-recommends"
    if flavor == "postgresql":
        needed = _run(*apt_get, *install, "--simulate", "postgresql")
        names = re.findall(r"^Inst (\S+)", needed, re.MULTILINE)
        wanted = [name for name in names if not _NOT_FOR_POSTGRESQL.match(name)]
        _run(*apt_get, install[0], "download", *wanted, cwd=work)
    elif flavor in _PROGRAMS:
        _run(*apt_get, "download", flavor, cwd=work)
    elif newest:
        _run(*apt_get, *install, "--download-only", "--yes", f"{flavor}-server")
    else:
        _run(*apt_get, "download", f"{flavor}-server", f"{flavor}-tools", *_LIBRARIES, cwd=work)
    return list(work.rglob("*.deb"))


def _sources(newest: bool) -> str:
    """List the suites to use on the configured mirror. Debian 12 has Valkey in backports."""
    release = platform.freedesktop_os_release()
    codename = release.get("UBUNTU_CODENAME") or release.get("VERSION_CODENAME", "")
    components = "main universe" if "UBUNTU_CODENAME" in release else "main"
    suites = [codename, f"{codename}-updates", f"{codename}-backports"]
    if newest:
        suites = ["devel" if "UBUNTU_CODENAME" in release else "sid"]
    configured = _run("apt-get", "update", "--print-uris")
    # Other vendors' repositories share the codename, but seldom have an updates suite.
    for suite in (f"{codename}-updates", codename):
        if mirror := re.search(rf"'(\S+)/dists/{re.escape(suite)}/InRelease'", configured):
            return "".join(f"deb {mirror[1]} {name} {components}\n" for name in suites)
    raise UnpackFailed(f"apt has no mirror configured for the release {codename!r}")


def _write_launchers(root: Path, flavor: str) -> None:
    is_postgresql = flavor == "postgresql"
    programs = "usr/lib/postgresql/*/bin/*" if is_postgresql else f"usr/bin/{flavor}-*"
    library = "libpq.so*" if is_postgresql else "libjemalloc.so*"
    libraries = next(root.rglob(library)).parent.relative_to(root)
    # A C library works only with its own loader.
    own_loader = next((root / libraries).glob("ld-linux*"), None)
    loader = f'"$root/{own_loader.relative_to(root)}" ' if own_loader else ""
    (root / "bin").mkdir(exist_ok=True)
    for path in root.glob(programs):
        launcher, program = root / "bin" / path.name, path.relative_to(root)
        launcher.write_text(_LAUNCHER.format(libraries=libraries, loader=loader, program=program))
        launcher.chmod(0o755)


def _run(*command: str, cwd: Path | None = None) -> str:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        raise UnpackFailed(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
