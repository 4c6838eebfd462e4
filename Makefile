# Each target does its own set-up in .venv. Set these on the command line: `make test SERVER=redis`.
PYTHON ?= python3
SERVER = $(or $(ECHOMQ_TEST_SERVER),valkey)
PORT = 6379
URL =
DIR =
DASHBOARD =
ARGS =
BENCH_PYTHON =

BIN = .venv/bin
PIP_INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check
UV = $(BIN)/uv --quiet
# A test that hangs ends its process, and with that the run.
# Three processes keep two cores busy, as many tests wait for a server or a worker.
PYTEST = -m pytest -n 3 --max-worker-restart=0
CHECK_PYTHON = { $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	echo "EchoMQ needs Python 3.11 or later, and $(PYTHON) gives: $$($(PYTHON) --version 2>&1)." \
	"Install a newer one and name it: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }; }

.PHONY: help demo test test-browser test-hosts test-python314 test-django test-lowest \
	test-beside-others lua-coverage chaos chaos-long differential lint docs bench valkey

help:
	@echo 'make demo [URL=...] [DIR=...]      count the words in a folder, in memory or on a server'
	@echo 'make test [SERVER=...] [ARGS=...]  test on a throwaway valkey, redis, newest or container'
	@echo 'make test-browser                  test the dashboard in headless Chromium and Firefox'
	@echo 'make test-hosts                    test the client under uWSGI, gunicorn, uvicorn and gevent'
	@echo 'make test-python314                test tasks and workers on Python 3.14'
	@echo 'make test-django PYTHON=...        test Django 5.2 and 6, on Python 3.12 or later'
	@echo 'make test-django-suite PYTHON=...  run the task tests of Django 6 against the backend'
	@echo 'make test-lowest                   test with the lowest versions that pyproject.toml allows'
	@echo 'make test-beside-others            install the wheel beside Celery, arq and limits'
	@echo 'make lua-coverage                  run the contract suite, and list the Lua that it misses'
	@echo 'make chaos [ARGS=...]              check the guarantees under injected faults'
	@echo 'make chaos-long [ARGS=...]         the same with a million jobs'
	@echo 'make differential [ARGS=...]       compare the model with the Lua on fresh seeds'
	@echo 'make lint                          ruff, mypy, the import contracts and luacheck'
	@echo 'make docs                          build the manual as a site, in build/docs'
	@echo 'make test-upgrade                  test upgrades from 0.1.0, which it takes from git'
	@echo 'make bench [ARGS=...]              run the benchmarks; BENCH_PYTHON=3.14 runs every peer'
	@echo 'make valkey [PORT=6379]            run a local Valkey until Ctrl-C'

# Not echoed, as the URL may hold a password. make exports both, and the shell quotes them.
demo: .venv/$(if $(DASHBOARD),dashboard,core)-installed
	@$(BIN)/python examples/wordcount.py $(if $(URL),--url "$$URL") \
		$(if $(DASHBOARD),--dashboard) $(if $(DIR),"$$DIR")

test: .venv/dev-installed
	ECHOMQ_TEST_SERVER=$(SERVER) $(BIN)/python $(PYTEST) $(ARGS)

test-browser: .venv/dev-installed
	$(BIN)/python -m pytest -o addopts=--import-mode=importlib tests/browser $(ARGS)

# uWSGI is built from source, which needs a C compiler and Python's headers.
test-hosts: .venv/hosts-installed
	$(BIN)/python $(PYTEST) -o addopts=--import-mode=importlib tests/hosts $(ARGS)

test-python314: .cache/python314/installed
	.cache/python314/bin/python $(PYTEST) tests/tasks tests/worker $(ARGS)

# Django 6 needs Python 3.12. Only the extra is installed, so that what it lacks shows.
test-django: .venv/dev-installed
	set -e; for django in 'django==5.2.*' 'django>=6'; do \
		$(UV) venv --clear --python $(PYTHON) .cache/django; \
		$(UV) pip install --python .cache/django --editable '.[django]' "$$django" \
			pytest pytest-timeout pytest-xdist 'psycopg[binary,pool]'; \
		.cache/django/bin/python $(PYTEST) tests/integrations/django $(ARGS); \
	done

# Django's own tests of its task framework come with its source, and not with its wheel.
.PHONY: test-django-suite
test-django-suite: .venv/dev-installed
	$(UV) venv --clear --python $(PYTHON) .cache/django-suite
	$(UV) pip install --python .cache/django-suite --editable '.[django]' 'django==6.1.*' pip
	cd .cache/django-suite && bin/python -m pip download --quiet --disable-pip-version-check \
		--no-deps --no-binary django "django==$$(bin/python -m django --version)" && tar xf django-*.tar.gz
	.cache/django-suite/bin/python -m tools.django_suite .cache/django-suite/django-*/tests

# The tests that lean on a dependency. The others use the same calls.
USES_DEPENDENCIES = tests/cli tests/web tests/inspection tests/integrations tests/tasks \
	tests/outbox tests/topologies tests/wire tests/scheduling/test_calendar.py tests/worker/test_recycling.py \
	--ignore tests/tasks/test_typing.py --ignore tests/wire/test_processes.py

test-lowest: .cache/lowest/installed
	.cache/lowest/bin/python $(PYTEST) $(or $(ARGS),$(USES_DEPENDENCIES))

test-beside-others: .venv/dev-installed
	$(BIN)/python -m pytest tests/packaging/beside_others.py $(ARGS)

lua-coverage: .venv/dev-installed
	ECHOMQ_TEST_SERVER=$(SERVER) $(BIN)/python $(PYTEST) -p tools.lua_coverage \
		$(or $(ARGS),tests/contract)

chaos: .venv/dev-installed
	$(BIN)/python -m tools.chaos $(ARGS)

chaos-long: .venv/dev-installed
	$(BIN)/python -m tools.chaos --jobs 1000000 --faults 100 $(ARGS)

differential: .venv/dev-installed
	ECHOMQ_TEST_SERVER=$(SERVER) $(BIN)/python -m tests.contract.differential $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@command -v luacheck >/dev/null || { \
		echo 'luacheck is missing: `apt install lua-check` or `brew install luacheck`.' >&2; exit 1; }
	luacheck --quiet lua

# From nothing each time, as Sphinx does not repeat the warnings of a page that has not changed.
docs: .venv/docs-installed
	rm -rf build/docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning docs build/docs
	@echo 'Open build/docs/index.html'

.PHONY: test-upgrade
test-upgrade: .venv/dev-installed
	ECHOMQ_TEST_SERVER=$(SERVER) $(BIN)/python -m pytest -o addopts=--import-mode=importlib tests/upgrade $(ARGS)

# Peers run on the same Python as EchoMQ, and some need a new one.
BENCH_ENV = $(if $(BENCH_PYTHON),.cache/python$(subst .,,$(BENCH_PYTHON)),.venv)
bench: $(BENCH_ENV)/$(if $(BENCH_PYTHON),installed,dev-installed)
	$(BENCH_ENV)/bin/python -m benchmarks $(ARGS)

valkey:
	@if docker compose version >/dev/null 2>&1 && docker info >/dev/null 2>&1; then \
		VALKEY_PORT=$(PORT) exec docker compose up valkey; \
	else \
		$(CHECK_PYTHON) && exec $(PYTHON) -m tools.valkey --port $(PORT); \
	fi

.venv/core-installed: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) --editable .
	@touch $@

.venv/dashboard-installed: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) --editable '.[dashboard]'
	@touch $@ .venv/core-installed

.venv/dev-installed: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) --editable '.[dev]'
	@touch $@ .venv/core-installed

# The API reference imports every integration.
.venv/docs-installed: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) --editable '.[all,docs]'
	@touch $@ .venv/core-installed

.venv/hosts-installed: .venv/dev-installed
	$(PIP_INSTALL) --editable '.[hosts]'
	@touch $@

# The floors of what users install become constraints, under which the test tools are resolved.
# A floor with no wheel for this Python gives way to the first version that has one.
.cache/lowest/installed: pyproject.toml | .venv/dev-installed
	$(UV) venv --clear --python $(BIN)/python .cache/lowest
	$(UV) pip compile pyproject.toml --extra all --resolution lowest-direct --only-binary :all: \
		--python .cache/lowest --output-file .cache/lowest/constraints.txt
	$(UV) pip install --python .cache/lowest --constraint .cache/lowest/constraints.txt \
		--editable '.[dev]'
	@touch $@

OTHER_PYTHONS = .cache/python312 .cache/python313 .cache/python314

$(OTHER_PYTHONS:=/installed): %/installed: pyproject.toml | %/bin/pip .venv/dev-installed
	$(UV) pip install --python $*/bin/python --editable '.[dev]'
	@touch $@

$(OTHER_PYTHONS:=/bin/pip): .cache/python3%/bin/pip:
	@for python in python3.$* "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/3.$**/bin/python; do \
		"$$python" -c 'import ensurepip' 2>/dev/null && exec "$$python" -m venv .cache/python3$*; \
	done; \
	command -v micromamba >/dev/null || { \
		echo 'Python 3.$* is missing: put python3.$* on the PATH, or install micromamba.' >&2; exit 1; }; \
	micromamba create -q -y -p "$$PWD/.cache/python3$*" -c conda-forge python=3.$* pip

$(BIN)/pip:
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv .venv
