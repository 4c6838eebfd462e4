"""A shop in which an order and its job commit together, on Django.

pip install ".[django]"                 # and "psycopg[binary]", for PostgreSQL
make valkey                             # each server in its own terminal
cd examples/django_shop
python manage.py migrate
python manage.py runserver
python manage.py echomq_worker
curl localhost:8000/orders -d product=tea -d quantity=2
curl localhost:8000/orders/1

It uses SQLite. For PostgreSQL, set PGDATABASE, and PGHOST and PGUSER as psql would need them.
Read shop/views.py first.
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
    execute_from_command_line()
