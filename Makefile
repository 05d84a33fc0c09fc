# The first of these that is 3.11 or newer. Name another with `make PYTHON=...`.
PYTHON ?= $(shell for name in python3 python3.11 python3.12 python3.13 python3.14 python; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
CLICKHOUSE = $(shell command -v clickhouse)

.PHONY: demo test test-slow test-storage test-cluster test-lowest test-all lint bench schema

demo: .venv/.demo
	exec $(BIN)/hybridproxy demo $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow and not heavy' $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'slow and not heavy' $(ARGS)

test-storage: .venv/.storage
	$(BIN)/pytest -n 2 --dist loadfile -m heavy tests/mover/test_storage*.py tests/tables/test_s3.py

# It needs `clickhouse` on PATH, and ZooKeeper.
test-cluster: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'heavy and not slow' tests/cluster $(ARGS)

# One test file for each library's use, on the lowest versions that pyproject.toml allows.
# An older Pydantic spells the JSON schema differently, so the saved copy is not compared with it.
test-lowest: .venv/.dev
	$(BIN)/python -m tests.support.lowest .cache/lowest
	.cache/lowest/bin/python -m pytest -n 2 --dist loadfile -m 'not slow and not heavy' \
		tests/config tests/admin \
		tests/server/test_statements.py tests/server/test_own_client.py tests/mover/test_types.py \
		tests/mover/test_history.py tests/mover/test_manual.py \
		--deselect tests/config/test_json_schema.py::test_the_saved_schema_is_current

test-all: .venv/.heavy
	$(if $(CLICKHOUSE),,@echo "There is no clickhouse on PATH, so tests/cluster is skipped.")
	$(BIN)/pytest -m 'heavy or not heavy' $(if $(CLICKHOUSE),,--ignore tests/cluster) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python -m benchmarks.queries $(ARGS)

schema: .venv/.dev
	$(BIN)/python -m hybridproxy.config.json_schema > config/hybrid.schema.json

$(BIN)/pip:
	$(or $(PYTHON),$(error Python 3.11 or newer is needed. Name it with: make PYTHON=PATH)) -m venv .venv

.venv/.demo .venv/.dev .venv/.storage .venv/.heavy: .venv/.%: pyproject.toml | $(BIN)/pip
	@echo "Installing into .venv. The first time takes a minute or two."
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[$*]'
	@touch $@
