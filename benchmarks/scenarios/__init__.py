"""Benchmarks of EchoMQ alone. To add one, put a function like this in any module here:

    @scenario
    def large_payloads(server: Server) -> Iterator[Figure]:
        ...
        yield Figure("enqueue 1 MB", jobs / seconds, "jobs/s")

It runs once a round, in a new process and on a new server, under `--only large-payloads` or
`--only scenarios`. With `--against`, it also runs on that commit, which imports only its module.
It bounds its own loops, and raises if the work was not done.
"""

import pkgutil
from collections.abc import Callable, Iterable
from importlib import import_module

from benchmarks.figures import Figure
from tools.servers import Server

Scenario = Callable[[Server], Iterable[Figure]]

_registry: dict[str, Scenario] = {}


def scenario(function: Scenario) -> Scenario:
    _registry[function.__name__.replace("_", "-")] = function
    return function


def discover() -> dict[str, Scenario]:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return dict(_registry)
