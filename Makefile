PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-cluster lint bench

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py $(if $(DATA),"$$DATA")

test: .venv/installed-dev
	$(BIN)/pytest -m "not slow and not cluster"

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

test-cluster: .venv/installed-dev $(if $(shell command -v weed),,.venv/moto/bin/moto_server)
	PATH="$$PATH:$(CURDIR)/.venv/moto/bin" $(BIN)/pytest -m cluster

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/bench/installed
	.venv/bench/bin/python -m benchmarks $(SUITES) $(if $(DATA),--photos "$$DATA")

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# These two stand apart, since pip cannot reconcile LitData's or moto's boto3 with s3fs.
.venv/bench/installed: pyproject.toml | $(BIN)/pip
	$(PYTHON) -m venv .venv/bench
	.venv/bench/bin/pip install --quiet --editable ".[bench]"
	touch $@

.venv/moto/bin/moto_server: | $(BIN)/pip
	$(PYTHON) -m venv .venv/moto
	.venv/moto/bin/pip install --quiet "moto[s3]>=5,<6" flask-cors
