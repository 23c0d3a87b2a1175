# Each target builds the environment that it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmarks

demo: $(VENV)/.package
	$(BIN)/eigengossip plan examples/latencies.csv --site-table examples/sites.csv \
		--no-route Oregon,Singapore --parameters 1.3B --compute 2s -o demo

test: $(VENV)/.test
	$(BIN)/pytest -q --numprocesses 3 --dist loadfile

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(VENV)/.benchmarks
	for name in kernel traced scaling analysis forecasts forecasts_linearised networks \
		weights designs designs_trained \
		plans ranks round_times language_speed sites sites_trained faults chaos_cases; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done
	$(BIN)/python benchmarks/language.py out/language
	$(BIN)/python benchmarks/designs_language.py out/designs
	$(BIN)/python benchmarks/plans_trained.py out/plans

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
