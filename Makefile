# Everything is installed inside the checkout: uv in .tools, the environment in .venv.

PYTHON ?= python3
PYTEST_ARGS ?= -n 4
POSTGRES_FOLDER ?= .tools
UV_VERSION := 0.14.0
export UV_CACHE_DIR ?= $(CURDIR)/.tools/cache

UV := .tools/bin/uv
BIN := .venv/bin
INSTALLED := .venv/.installed
SDKS := .tools/sdks
DEMO := .tools/demo
LOWEST := .tools/lowest
RESOLVE := $(UV) pip compile pyproject.toml --quiet --universal --python-version 3.11
COMPILE := $(RESOLVE) --generate-hashes --custom-compile-command "make lock"

# Only from the command line: in the environment, POSTGRES may well mean something else.
ifeq ($(origin POSTGRES),command line)
SERVER := $(POSTGRES_FOLDER)/postgresql-$(POSTGRES)/bin/postgres
endif
PYTEST := -m pytest $(if $(SERVER),--postgres=$(dir $(SERVER)))

# The tests start hundreds of Python processes. Images often turn the bytecode cache off, and uv
# installs no bytecode, so each process would compile every library again.
test test-pooler test-lowest: export PYTHONDONTWRITEBYTECODE :=
test test-pooler test-lowest: export PYTHONPYCACHEPREFIX := $(CURDIR)/.tools/bytecode

.PHONY: help install demo test test-pooler test-lowest sdks bench lint lock migration freeze-release

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1	/p' Makefile | expand -t 22

install: $(INSTALLED) ## Make the environment in .venv

demo: $(DEMO)/.installed ## Run orders across three worker processes, on a throwaway PostgreSQL
	@$(DEMO)/bin/python -m dtpg demo

test: $(INSTALLED) $(SERVER) ## Run the tests; with POSTGRES=14, on that version
	$(BIN)/python $(PYTEST) $(PYTEST_ARGS)

test-pooler: $(INSTALLED) $(SERVER) ## Run the behaviour tests through PgBouncer
	$(BIN)/python $(PYTEST) --pooler $(PYTEST_ARGS)

test-lowest: $(LOWEST)/.installed $(SERVER) ## Run the tests on the lowest declared versions
	$(LOWEST)/bin/python $(PYTEST) --lock=requirements/lowest.txt $(PYTEST_ARGS)

sdks: $(SDKS)/javascript/.built $(SDKS)/java/.built ## Build the workers that test the gateway

bench: $(INSTALLED) ## Run the benchmarks; BENCH_ARGS=--help lists them
	$(BIN)/python -m tests.benchmarks $(BENCH_ARGS)

lint: $(INSTALLED) ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(UV) ## Pin the dependencies of pyproject.toml in requirements/
	$(COMPILE) --group dev --extra dashboard --extra gateway --extra encryption --extra store \
		--output-file requirements/dev.txt $(LOCK_ARGS)
	$(COMPILE) --constraint requirements/dev.txt --output-file requirements/base.txt $(LOCK_ARGS)
	$(COMPILE) --extra embedded --constraint requirements/dev.txt \
		--output-file requirements/embedded.txt $(LOCK_ARGS)
	$(RESOLVE) --all-extras --no-deps --resolution lowest-direct --no-header > .tools/floors.txt
	$(COMPILE) --all-extras --group test --constraint .tools/floors.txt --no-annotate \
		--output-file requirements/lowest.txt $(LOCK_ARGS)

migration: $(INSTALLED) ## Write the unreleased revision from sql/ and migrations/changes/
	$(BIN)/python -m migrations.generate

freeze-release: $(INSTALLED) ## Save a hub that every later version must migrate and finish
	$(BIN)/python -m tests.upgrades.freezing

$(POSTGRES_FOLDER)/postgresql-%/bin/postgres:
	@command -v micromamba >/dev/null || { \
		echo "Installing PostgreSQL $* needs micromamba, which is not on PATH. Install it, or use"; \
		echo "a server of your own: make test PYTEST_ARGS=--postgres=/usr/lib/postgresql/$*/bin"; \
		exit 1; } >&2
	@echo "Installing PostgreSQL $* in $(POSTGRES_FOLDER)"
	@micromamba create --yes --quiet --root-prefix "$(abspath $(POSTGRES_FOLDER))/mamba" \
		--prefix "$(abspath $(POSTGRES_FOLDER))/postgresql-$*" \
		--override-channels --channel conda-forge "postgresql=$*"

$(SDKS)/javascript/.built: $(wildcard tests/gateway/sdks/javascript/*)
	@echo "Building the JavaScript worker in $(@D)"
	@mkdir -p $(@D) && cp $^ $(@D)
	@cd $(@D) && npm ci --cache ../npm --prefer-offline --ignore-scripts --no-audit --no-fund \
		--loglevel error
	@touch $@

$(SDKS)/java/.built: $(wildcard tests/gateway/sdks/java/*)
	@echo "Building the Java worker in $(@D)"
	@rm -rf $(@D) && mkdir -p $(@D) && cp $^ $(@D)
	@cd $(@D) && mvn --batch-mode --quiet -Dmaven.repo.local="$$PWD/../maven" -DoutputDirectory=lib \
		org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies
	@cd $(@D) && javac -encoding UTF-8 -cp "lib/*" Worker.java
	@touch $@

# Some Pythons come with pip and no venv module, and some the other way round.
$(UV):
	@echo "Installing uv in .tools"
	@if $(PYTHON) -m pip --version >/dev/null 2>&1; then pip="$(PYTHON) -m pip"; \
	else $(PYTHON) -m venv .tools/pip && pip=".tools/pip/bin/python -m pip"; fi && \
	PIP_ROOT_USER_ACTION=ignore PIP_REQUIRE_VIRTUALENV=false $$pip install --quiet --no-user \
		--no-cache-dir --disable-pip-version-check --upgrade --target .tools uv==$(UV_VERSION)

$(INSTALLED): requirements/dev.txt
$(INSTALLED): LOCK := requirements/dev.txt
# The demo has a small environment of its own, without the tests' libraries.
$(DEMO)/.installed: requirements/base.txt
$(DEMO)/.installed: LOCK := requirements/base.txt

$(INSTALLED) $(DEMO)/.installed: SYNC = echo "--editable ." | \
	$(UV) pip sync --quiet --python $(@D)/bin/python - $(LOCK)
$(INSTALLED) $(DEMO)/.installed: pyproject.toml requirements/embedded.txt | $(UV)
	@echo "Installing dtpg and its dependencies in $(@D)"
	@test -x $(@D)/bin/python || $(UV) venv --quiet --python $(PYTHON) $(@D)
	@$(SYNC)
	@$(@D)/bin/python -c "import dtpg.local as local; exit(not local.installed_bin_dir())" || \
		{ echo "No PostgreSQL is installed: adding the embedded one"; \
		$(SYNC) requirements/embedded.txt; }
	@touch $@

# The oldest Python too: the lowest versions have no wheels for the newest.
$(LOWEST)/.installed: pyproject.toml requirements/lowest.txt | $(UV)
	@echo "Installing dtpg and the lowest versions of its dependencies in $(@D)"
	@test -x $(@D)/bin/python || $(UV) venv --quiet --python 3.11 $(@D)
	@echo "--editable ." | $(UV) pip sync --quiet --python $(@D)/bin/python - requirements/lowest.txt
	@touch $@
