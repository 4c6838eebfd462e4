"""Log formats for a worker process: text for people, JSON for machines."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime

from echomq.wording import escaped


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s [%(process)d] %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        """An error's text is a user's data: it may neither drive the terminal nor fake a record."""
        return escaped(super().format(record), but="\t\n").replace("\n", "\n    ")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if job := getattr(record, "job", None):
            entry["job"] = job
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


configured: tuple[str, bool] | None = None  # For the processes that run jobs to do the same.


def configure(level: str, as_json: bool) -> None:
    """An app that has set up logging keeps its handlers, unless JSON is asked for."""
    global configured
    configured = level, as_json
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=as_json)
    logging.getLogger("echomq").setLevel(level.upper())
