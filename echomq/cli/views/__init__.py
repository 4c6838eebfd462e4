"""How each command's answer looks. It imports Rich, so commands load it only when needed."""

# ruff: noqa: F403
from echomq.cli.views.common import *
from echomq.cli.views.detail import *
from echomq.cli.views.limiters import *
from echomq.cli.views.listing import *
from echomq.cli.views.overview import *
from echomq.cli.views.queues import *
from echomq.cli.views.tables import *
from echomq.cli.views.tasks import *
