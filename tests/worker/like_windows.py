"""`python like_windows.py MODULE ARGS...` runs a module without the names that only Unix has."""

import asyncio  # noqa: F401 - these choose their Unix parts when they are first imported.
import multiprocessing.connection  # noqa: F401
import os
import runpy
import select
import selectors
import signal
import socket
import sys

import psutil  # noqa: F401

WINDOWS_SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM"}
UNIX_ONLY = {
    signal: " ".join({*signal.Signals.__members__, "SIGCLD", "SIGIOT"} - WINDOWS_SIGNALS)
    + " SIG_BLOCK SIG_UNBLOCK SIG_SETMASK alarm pause pthread_kill pthread_sigmask setitimer"
    + " siginterrupt sigwait",
    os: "fork forkpty register_at_fork killpg setpgid getpgid setsid getuid geteuid mkfifo uname"
    " sysconf wait WNOHANG O_NONBLOCK sched_getaffinity getloadavg name",
    select: "poll epoll POLLIN",
    socket: "send_fds recv_fds MSG_DONTWAIT SO_REUSEPORT",
}


def os_name(attribute):
    """Only EchoMQ is told that it is on Windows, since `pathlib` could not bear it."""
    if attribute != "name":
        raise AttributeError(attribute)
    return "nt" if sys._getframe(1).f_globals["__name__"].startswith("echomq") else "posix"


if __name__ == "__main__":
    selectors.DefaultSelector = selectors.SelectSelector
    for module, names in UNIX_ONLY.items():
        for name in names.split():
            vars(module).pop(name, None)
    os.__getattr__ = os_name
    for name in ("fcntl", "resource", "termios", "tty", "pwd", "grp", "uvloop"):
        sys.modules[name] = None
    sys.path[0] = os.getcwd()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
