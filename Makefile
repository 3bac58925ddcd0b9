PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-cluster test-lowest lint bench gpu

demo: .venv/installed-demo
	$(BIN)/python examples/demo.py $(if $(DATA),"$$DATA")

test: .venv/installed-dev
	$(BIN)/pytest -n 2 -m "not slow and not cluster"

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m slow

test-cluster: .venv/installed-dev $(if $(shell command -v weed),,.venv/moto/bin/moto_server)
	PATH="$$PATH:$(CURDIR)/.venv/moto/bin" $(BIN)/pytest -n 2 --dist loadfile -m cluster

# With an empty model cache, so that the download is tried too.
test-lowest: .venv/lowest/installed
	rm -rf .venv/lowest/models
	HF_HUB_CACHE="$(CURDIR)/.venv/lowest/models" .venv/lowest/bin/pytest tests/flows/plan/test_incremental.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/bench/installed
	.venv/bench/bin/python -m benchmarks $(SUITES) $(if $(DATA),--photos "$$DATA") $(if $(TEXTS),--texts "$$TEXTS") \
		$(if $(MEDIA),--media "$$MEDIA")

# It installs nothing, and needs only torch, torchvision, NumPy and Pillow. The tests of whole runs
# join in where the project's own environment exists.
gpu: GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(GPU_PYTHON) tests/gpu/test_bare.py
	$(if $(wildcard $(dir $(GPU_PYTHON))pytest),$(GPU_PYTHON) -m pytest tests/gpu/test_cuda.py)
	$(GPU_PYTHON) -m benchmarks device

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

.venv/lowest/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --quiet --no-cache --python .venv/lowest --resolution lowest-direct --editable . "pytest>=8"
	touch $@

# These two stand apart, since pip cannot reconcile LitData's or moto's boto3 with s3fs.
.venv/bench/installed: pyproject.toml | $(BIN)/pip
	$(PYTHON) -m venv .venv/bench
	.venv/bench/bin/pip install --quiet --editable ".[bench]"
	touch $@

.venv/moto/bin/moto_server: | $(BIN)/pip
	$(PYTHON) -m venv .venv/moto
	.venv/moto/bin/pip install --quiet "moto[s3]>=5,<6" flask-cors
