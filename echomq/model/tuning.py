"""Sizes and bounds. The rules hold for other values, but the Lua must have the same ones."""

from echomq.model.job import SECOND

# These keep every command short.
BATCH = 256  # How many jobs one phase of one command moves.
BYTES = 1 << 20  # A command stops reading bodies once it has read this much.
RECORDS_AT_ONCE = 1000  # A command stops deleting jobs once they had so many records and pages.
SCAN_BATCH = 500  # About how many rows one command of a search reads.
MAX_KEEPS = 16  # How many different keeps a queue notes: the latest.
SAMPLED_KEEPS = 16  # In how many steps the outcomes are sampled for keeps that were not noted.
SPARE_VISITS = 16  # How many groups that cannot start a job one claim may visit.

# Visiting a group costs several times what a tiny job does. So when a worker that prefetches
# finds many groups, each group with no limit gets a quantum of jobs in its turn, and not one.
MANY_GROUPS = 64
QUANTUM = 16

RATE_BUCKETS = 100  # Bounds a rate's log, at the price of up to 1% of the rate.
WINDOW_PER_LAG = 50  # A claim's `lag` counts for at most 1/50 of a rate's window.

MAX_SHAPES = 16  # How many sets of named limiters one claim looks at.
STRIDE = 55_440  # How far a job moves a subqueue's turn at weight 1. Small weights all divide it.
MAX_LAG = 2 * QUANTUM  # By how many turns a subqueue may be behind the others.
WOKEN_AT_ONCE = 16  # How many subqueues one wake-up moves,
WAKE_AGAIN = 10_000  # and how soon the next does.
MAX_WAITERS = 32  # For one named limiter. Code outside a job gets half of these.
PATIENCE = 250_000  # How long room is set aside for a waiter that is due to ask.
# While queues wait for a short rate, it is given out in parts. There is time for more parts than
# it has, so that a late one loses nothing.
PACED_PARTS = 5
PARTS_PER_WINDOW = 7
LONGEST_PACED = 2 * SECOND
SHORTEST_PACED = SECOND // 2
MOST_PACED = 100  # A larger amount is left whole, as spreading it out delays a short backlog.
# A waiter is woken when there is room. In case that is lost, it asks again after so long:
ASK_AGAIN = SECOND  # for a place or a pause;
ASK_AGAIN_FOR_RATE = 10 * SECOND
ASK_AGAIN_FOR_KEY = 30 * SECOND  # for a key, as thousands may be waiting.
OUTAGE = 2 * SECOND  # A longer silence may have kept holders from renewing.
SHORT_OUTAGE = SECOND // 2  # So may this, if their leases are short. They get as long again.
TIDIED_LIMITERS = 32  # How many unused keys a command deletes, beyond as many as it loaded.

MAX_LOST = 10  # A job that loses this many leases is dead.
MAX_FAULTS = 10  # How many failures a job keeps the text of.
MAX_STREAM = 8 << 20  # Bytes of chunks, for one job.
MAX_LOG = 256 << 10
PAGE_BYTES = 4096  # A page of entries that has this many bytes takes no more.
PAGE_WEIGHT = 300  # What a page costs beyond its entries.
READ_BYTES = 64 << 10  # A command stops reading pages once it has read this much.
MAX_RUNS = 10  # How many attempts it keeps the start and the worker of.
MAX_NAMES = 2000  # How many workers a queue keeps the names of.
REPEAT_OVER = 40  # A longer text is left out of a fault if the job's next fault has it too.
MAX_RECORDS = 1000  # Steps and signals, for one job.
ROW_WEIGHT = 200  # What a kept row costs beyond its bodies, in bytes.
FAULT_WEIGHT = 100  # The same for each of its faults,
TAG_WEIGHT = 140  # for each of its tags,
TEXT_WEIGHT = 170  # and for each shared text that it uses.
SAMPLED_JOBS = 200  # How many jobs of each state stand for the rest in an estimate of memory.
SCATTER = 2654435761  # A prime, by which the sample keeps out of step with any pattern in the jobs.
KEPT_CAP = 256 << 20  # The budget: how many bytes of outcomes all queues keep, at most.
SHARE_FOR = 10 * SECOND  # How long a share of it holds. It then lapses, in case there is more room.
# A queue reports growth in steps of this part of the budget or, if less, of its last share.
BUDGET_STEPS = 256
SHARE_STEPS = 8
LEAD_FOR = 60 * SECOND  # How long a job keeps a full server's reserve after it last asked.

LEAST_STEP = SECOND  # A smaller step back of the clock is waited out.
MAX_SHIFTED_LEASES = 4000  # Any more keep their deadlines until they are renewed.
SHIFTED_LEASE = 5 * SECOND  # A step leaves a lease at least this long.
LONGEST_LISTING = 60 * SECOND  # A worker that is listed for longer was listed before a step.
LATE_WITHIN = 5 * SECOND  # A worker whose listing ends this soon has missed a heartbeat.
LOST_FOR = 3600 * SECOND  # How long a worker that never signed off is shown as lost,
MAX_LOST_WORKERS = 100  # and how many of those a queue remembers.

RECENT_RUNS = 10  # How many of its latest runs a schedule remembers,
OLDER_FAILURES = 5  # how many dead ones from before those,
RUN_ERROR = 160  # and how many bytes of each one's error.
NAMES_AT_ONCE = 2000  # About how many groups or schedules one command looks through.

SHORT_PAYLOAD = 16384  # One that is no longer may always be read for its task, or be copied.
MAX_COUNTED_TASKS = 1000  # Any more are counted together.

MAX_APPS = 32  # With this many, a queue forgets an app that has no worker.
HANDLERS_FOR = 7 * 86_400 * SECOND  # How long an app's handlers outlast it on a shared queue.
MAX_VERSIONS = 32  # For each app.
SAMPLE_EVERY = 10 * SECOND
MAX_SAMPLES = 2200  # Six hours, and the longest step of a chart.
SAMPLED = 128  # How many entries of each index are read to count the jobs that could start,
COST_READS = 1024  # and about how many pending jobs, for their costs.
SOON = 60 * SECOND  # A worker is needed this long before time brings work.
OLDEST_READS = 256  # About how many rows each part of the search for the oldest job reads.

FORGOTTEN_FOR = 10 * SECOND  # Forgotten receipts stay this long, unless there are too many.
MAX_FORGOTTEN = 8192
MAX_SENDERS = 32
