"""The specification of a queue, as immutable states and pure transitions: no I/O, no clock.

A command is a frozen value whose `apply` edits a `Draft` of one queue's state and gives the reply.
`memory://` runs this code, and each command's Lua script must reply the same.

States
  scheduled  Waits for its time.
  blocked    Waits for its flow to be committed, for other jobs, or for a signal.
  pending    Waits for a claim.
  active     Leased. Its `attempts` is the token that its worker's writes must show.
  dead       Failed for good. It stays until it is replayed, cancelled, removed or past a limit.
  completed, cancelled  Outcomes, kept for `keep` at most unless a dependant needs them.

Transitions (`Remove` and `Purge` also delete jobs in any state)
  new -> pending, scheduled       `Enqueue`, `WriteOnce`, or a schedule's tick
  new -> blocked                  `Stage` or `WriteOnce`, as a member of a flow
  scheduled -> pending            It falls due, or is brought forward
  pending -> scheduled            A debounce puts it off
  pending -> active               A claim
  pending -> dead                 It costs more than a rate ever allows
  active -> completed             Its worker completes it
  active -> pending, scheduled    A retry, release or deferral; a full server; a lost lease
  active -> blocked               It waits for a signal or for its children
  active -> dead                  A final failure; too many lost leases
  active -> cancelled             Its lease ends after `Cancel`
  blocked -> pending, scheduled   Its wait ends
  blocked -> dead                 A dependency ends badly, and it is not tolerant
  dead -> pending                 `Replay`
  dead -> blocked                 The dependencies that it died of are replayed
  scheduled, blocked, pending, dead -> cancelled   `Cancel`; or it expires before it starts

Invariants, which tests/model/invariants.py checks
  1. Each job is in exactly one index, that of its state.
  2. A claim adds one to a job's `attempts`, and nothing else changes it.
  3. An outcome never changes its state or result.
  4. No claim breaks a pause or a concurrency limit.
  5. A group's counts are right. Unless new defaults are being swept in, a group that only
     time can hold back has a turn or a timer.
  6. Only an unfinished job has a group's order, or a unique key that is not a throttle.
  7. No member of a flow starts while it is staged.
  8. Faults, records, tags and entries go with their job, and a shared text with its last user.
     `kept` weighs the outcomes that no dependant needs.
  9. Apps that own the same schedule or limit agree on its value.
 10. A subqueue is on one list, and something will wake it: a timer, or its group's next review.

Files
  job, state     The data                 lifecycle     The steps of every transition
  admission      Enqueue, unique keys     exchange      A worker's round trip; timers
  claiming       Which job starts next    leases        Renewal, completion, nacks
  limits         Concurrency, rates       job_commands  Cancel, remove, replay, signal
  flows          Gates, the outbox        links         Events between dependent jobs
  schedules      Recurring jobs           workers       Heartbeats, apps' declarations
  outcomes       Trimming, the budget     headroom      Jobs on a full server
  queries        Commands that only read  functions     The commands as functions
  faults         Failures, shared text    dead          The limit on dead jobs
  clock          Steps of the clock       tuning        Sizes and bounds
  notices        Outcome handlers' jobs   task_counts   Each task's counts
  streams        A job's chunks and log   persistent/   Immutable collections
  history        Samples of the totals    receipts      Writes that apply once
  schedule_logs  Schedules' latest runs   status        Lost workers, stopped groups
  candidates     What could start, for autoscaling
  tags, search   Finding jobs             runs          Each run's start, worker, end
  shared_limits  Named limiters           wait_lists    Jobs that need them
  taking         Taking from those        permits       Claiming those jobs
  backpressure   Caps on pending jobs
"""

# Each module's `__all__` says what it adds.
# ruff: noqa: F403
from echomq.model.admission import *
from echomq.model.backpressure import *
from echomq.model.candidates import *
from echomq.model.exchange import *
from echomq.model.flows import *
from echomq.model.functions import *
from echomq.model.headroom import *
from echomq.model.history import *
from echomq.model.job import *
from echomq.model.job_commands import *
from echomq.model.leases import *
from echomq.model.limits import *
from echomq.model.notices import *
from echomq.model.outcomes import *
from echomq.model.permits import *
from echomq.model.queries import *
from echomq.model.receipts import *
from echomq.model.runs import *
from echomq.model.schedule_logs import *
from echomq.model.schedules import *
from echomq.model.search import *
from echomq.model.shared_limits import *
from echomq.model.state import *
from echomq.model.status import *
from echomq.model.streams import *
from echomq.model.taking import *
from echomq.model.task_counts import *
from echomq.model.wait_lists import *
from echomq.model.workers import *
