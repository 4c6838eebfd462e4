"""What an outbox needs of its table. Each ORM implements `Table`.

| Column      | Type            | Holds                                                     |
|-------------|-----------------|-----------------------------------------------------------|
| number      | big integer     | The primary key. It rises, and is never used again        |
| key         | text, 22        | With `created`, `queue`, `task` and `body`: a `Row`       |
| created     | big integer     | Unix microseconds                                         |
| queue, task | text            |                                                           |
| body        | bytes           |                                                           |
| destination | text, 200       | The server and prefix that the row is for                 |
| ordered     | boolean         | It is in a group, so relays must not reorder it           |
| due         | big integer     | Unix microseconds before which relays leave it alone      |
| sent        | boolean         | Its job exists, and only cleaning up is left              |
| failures    | integer         | How often it was refused                                  |
| error       | text            | The last refusal, or ""                                   |

It has two indexes: (destination, due, number), and (destination, number) where failures > 0.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from echomq.outbox.rows import Row

MAX_DESTINATION = 200


class Stored(NamedTuple):
    """A row with all its columns, in the table's order."""

    number: int
    key: str
    created: int
    queue: str
    task: str
    body: bytes
    destination: str
    ordered: bool
    due: int
    sent: bool
    failures: int
    error: str

    @property
    def row(self) -> Row:
        return Row._make(self[:6])


class Where(NamedTuple):
    """The rows that meet every condition. A field with its default is no condition."""

    destination: str | None = None
    numbers: Sequence[int] | None = None  # `number` is one of these, which are at most 1,000.
    due_by: int | None = None  # `due` is at most this.
    sent: bool | None = None
    failing: bool = False  # `failures` is above 0.
    except_queues: Sequence[str] = ()
    except_destination: str | None = None
    created_by: int | None = None  # `created` is at most this.
    after: tuple[int, int] | None = None  # (`due`, `number`) is above this.


class Table(ABC):
    """Any thread may call it, and may block in it.

    Each call is one statement that commits at once, on a connection that is in no transaction of
    the app's. It raises `Unavailable` if the database is out of reach, and `Misconfigured` if the
    table is missing. After an error, the next call must get a fresh connection.
    """

    name = "echomq_outbox"  # For people. It should tell an app's outboxes apart.
    identity = ""  # Tells it from a table of that name in another database.
    is_shared = True  # False if only the app's own connection sees it. Then no thread is used.

    @abstractmethod
    def select(
        self,
        where: Where,
        order: Sequence[str],
        limit: int,
        offset: int = 0,
        bodies: bool = True,
        largest: int | None = None,
    ) -> list[Stored]:
        """`order` has columns, as in ("due", "-number"). Without `bodies`, each `body` is b"".

        So is each that has more than `largest` bytes.
        """

    @abstractmethod
    def update(self, where: Where, values: Mapping[str, Any]) -> int:
        """Set columns, and give how many rows matched."""

    @abstractmethod
    def delete(self, where: Where) -> None: ...

    @abstractmethod
    def count(self, where: Where, limit: int) -> int:
        """Stops at `limit`, so that it is cheap on a large table."""

    def release(self) -> None:  # noqa: B027
        """This thread is done with the table: close any connection that is the thread's own."""
