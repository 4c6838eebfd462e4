"""What the figures were taken on."""

import os
import platform
import subprocess
from datetime import UTC, datetime

import psutil

from benchmarks.environments import ROOT
from benchmarks.plan import Plan
from tools.servers import Server


def describe(plan: Plan, server: Server) -> dict[str, str]:
    """Leave out whatever this machine cannot tell."""
    info = server.info("server")
    name = "Valkey" if "valkey_version" in info else "Redis"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    uses_node = any(system.runtime == "node" for system in plan.systems)
    facts = {
        "Date": datetime.now(UTC).date().isoformat(),
        "Commit": _output("git", "describe", "--always", "--dirty"),
        "Hardware": f"{_cores()} cores, {_processor()}, {memory / 2**30:.0f} GiB",
        "System": f"{platform.system()} {platform.release()} {platform.machine()}",
        "Server": f"{name} {info[f'{name.lower()}_version']} on loopback, no persistence",
        "Python": platform.python_version(),
        "Node": _output("node", "--version").removeprefix("v") if uses_node else "",
        "Rounds": f"{plan.rounds}, with runs of about {plan.seconds:g} s",
        "Skipped": "; ".join(plan.skipped),
        "Argument": f"{plan.payload_size:,} bytes",
    }
    return {key: value for key, value in facts.items() if value}


def stolen() -> float:
    """The seconds of CPU that a hypervisor has kept from this machine, for each core."""
    return getattr(psutil.cpu_times(), "steal", 0) / (os.cpu_count() or 1)


def _cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _processor() -> str:
    for line in _output("lscpu").splitlines():
        if line.startswith("Model name:"):
            return line.partition(":")[2].strip()
    return _output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip()
