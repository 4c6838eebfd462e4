"""The dashboard and the HTTP API, as ASGI apps. They need the `dashboard` extra."""

from echomq.web.api import JobsAPI
from echomq.web.dashboard import Dashboard, Site

__all__ = ["Dashboard", "JobsAPI", "Site"]
