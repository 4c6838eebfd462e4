"""The worker.

A job is claimed by `fetcher`, as `prefetch` allows, and `dispatcher` hands it to `slots`. One of
the `executors` runs it through `execution`, `retries` says what becomes of it if it fails, and
`fetcher` settles it. `runtime` builds these parts, starts their threads and shuts them down.

| Thread (echomq-) | How many             | What it owns                                        |
|------------------|----------------------|-----------------------------------------------------|
| the event loop's | 1                    | Hooks, signal handlers, and async jobs              |
| runtime          | 1                    | Start-up, the memory limit, probes' files, shutdown |
| fetcher          | 1 or 2 for a server  | Its queues' claim state, under `Fetcher.lock`       |
| waiter           | as idle queues need  | A blocking wait. It then claims, under that lock    |
| leases           | 1 for each server    | Renewing leases, and hearing of cancellations       |
| permits          | 1 for a queue in use | Renewing its limiters' permits, and waking waiters  |
| heartbeat        | 1 for each server    | The listing and declarations. Only it sets `is_up`  |
| declare          | 1, for remote tasks  | Declaring their schedules. It then ends             |
| scheduler, relay | 1 each for a server  | Their lists of queues with work. Started when used  |
| budget           | 1 for each server    | The same, for sharing out the budget for outcomes   |
| outbox           | 1 for each outbox    | Relaying its rows, and measuring its backlog        |
| appends          | 1 for a queue in use | Sending jobs' chunks and logs. It ends when idle    |
| timeouts         | 1                    | Every deadline. It does no I/O                      |
| job              | as the jobs need     | One thread job, or one child process, at a time     |
| recycle          | 1 a spent child      | Ending that child, and starting the next            |
| stuck            | 1 a stuck handler    | That job's outcome                                  |
| proxy            | 1, and 1 a caller    | The store commands of child processes               |
| orphan, exit     | 1 each               | Ending the process when it must                     |

A server is what one blocking wait can cover: on a cluster, one queue. So a slow or refusing server
holds up only its own threads. What servers share is under `Prefetch._lock` and `Dispatcher._lock`,
which nobody holds during I/O, or is handed over through a deque, as `slots` explains.

`lifecycle` starts every thread, and stops the worker if one dies. The app's code runs only on the
event loop, job threads and stuck threads.
"""

from echomq.worker.worker import Worker, WornOut

__all__ = ["Worker", "WornOut"]
