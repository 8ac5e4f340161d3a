PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin

.PHONY: run test test-slow test-gpu lab test-lab export figures site test-site bench

# The quick profile of every section, into out/quick.
run: .venv/installed
	$(BIN)/rst reproduce --profile quick --out out/quick

test: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder

# Studies, and batches of real processes that get killed.
test-slow: .venv/installed
	$(BIN)/pytest -m slow

# Everything on a GPU beside the processor, reported in out/gpu.json. DEVICE=cpu runs anywhere.
test-gpu: .venv/installed
	$(BIN)/python -m tools.gpu_check --device $(DEVICE)

# JupyterLab, on the walkthrough. OPTIONS="--port=9000" goes to it.
lab: .venv/installed
	$(BIN)/python -m tools.lab $(OPTIONS)

# Its links and citations, in Chromium.
test-lab: .venv/installed
	$(BIN)/pytest -m lab

# After editing a notebook: regenerate rst_nb/ and its reference, and strip the notebooks' volatile metadata.
export: .venv/installed
	$(BIN)/nbdev-export
	$(BIN)/python -m tools.reference
	$(BIN)/nbdev-clean

# figures/, the tables in results/ and the notebooks' outputs, from the published records alone.
figures: .venv/installed
	$(BIN)/python -m tools.publish
	$(BIN)/nbdev-clean

# The pages, into _site. It needs Quarto and npm, and its test needs Chromium too.
site: .venv/installed
	$(BIN)/python -m tools.site

test-site: site
	$(BIN)/pytest -m site

# Speed beside the peers, and of each feature. DATA_DIR=... reads the data sets from a folder.
bench: .venv/installed
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks.speed $(if $(DATA_DIR),--data-dir "$(DATA_DIR)")
	$(BIN)/python -m benchmarks.features $(if $(DATA_DIR),--data-dir "$(DATA_DIR)")
	$(BIN)/python -m benchmarks.inputs

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@
