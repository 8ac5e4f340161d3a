PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lab export figures bench

# The quick profile of every section, into out/quick.
run: .venv/installed
	$(BIN)/rst reproduce --profile quick --out out/quick

test: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test
	$(BIN)/pytest

lab: .venv/installed
	$(BIN)/jupyter lab nbs

# After editing a notebook: regenerate rst_nb/, and strip the notebooks' volatile metadata.
export: .venv/installed
	$(BIN)/nbdev_export
	$(BIN)/nbdev_clean

# figures/ and results/tables.csv from the records in results/, with no data and no training.
figures: .venv/installed
	rm -rf out/published && mkdir -p out/published figures
	cp -r results/records out/published/
	$(BIN)/rst reproduce --profile paper --no-train --out out/published
	cp out/published/figures/*.png figures/
	cp out/published/tables.csv results/

# Speed beside the peers. DATA_DIR=... reads CIFAR-10 from a folder.
bench: .venv/installed
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks.speed $(if $(DATA_DIR),--data-dir "$(DATA_DIR)")

.venv/installed: pyproject.toml settings.ini
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@
