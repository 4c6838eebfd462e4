"""The worker.

Its parts, each with one duty and, but for the coroutines, on threads that no handler can block:

- `claimer` settles finished jobs and claims more; `waiters` tell it when there are some.
- `sentry` has the server claim them the moment that they come, while the worker is idle.
- `slots` hands jobs to the executors: `coroutines`, `threads` and `processes`.
- `keeper` renews leases; `heartbeat` lists the worker; `courier` fires schedules and relays news.
- `watchdog` enforces timeouts, and gives back what has not started.
- `crew` wires them together, and `shutdown` stops them in order.
- `signals`, `forking`, `output`, `logs` and `environment` share the process with the app's code.
- `relay` runs the commands of job processes.
"""

from echomq.worker.worker import Worker, WornOut

__all__ = ["Worker", "WornOut"]
