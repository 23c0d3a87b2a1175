# Each target builds the environment that it needs. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The release of PyTorch that the tests are known to pass with
TORCH ?= torch==2.13.0
# Compiling each module as it is imported is quicker than compiling all of PyTorch and Transformers.
INSTALL := $(BIN)/pip install --quiet --no-compile

OLDEST ?= python3.11
NEWEST ?= python3.15
PYTEST := -m pytest -q --numprocesses 3 --dist loadfile
QUICK := algorithms data formats gossip problems protocol spectral test_d*.py test_f*.py test_tables.py \
	theory/test_analysis.py simulation/test_sweep.py simulation/test_store.py \
	planning/test_l*.py planning/test_timing.py design/test_optimal_weights.py

BENCHMARKS := $(addprefix simulation.,kernel traced scaling exchanges networks language_speed compiled) \
	$(addprefix theory.,analysis forecasts forecasts_linearised) \
	$(addprefix design.,weights designs designs_trained) planning.plans loss.fit \
	$(addprefix ranks.,ranks memory pretrained checks speeds) \
	$(addprefix sites.,sites sites_trained faults chaos_cases protocol_cases)
# These write into a folder.
LONG := loss.language loss.outer_step design.designs_language planning.round_times \
	planning.plans_trained sites.soak

.PHONY: demo quick test lint docs oldest newest benchmarks

demo: $(VENV)/.package
	$(BIN)/eigengossip plan examples/latencies.csv --site-table examples/sites.csv \
		--no-route Oregon,Singapore --parameters 1.3B --compute 2s --rounds 25k \
		--gpu-memory 80GB --survive -o demo

quick: $(VENV)/.test
	$(BIN)/python $(PYTEST) -m "not slow" $(addprefix tests/,$(QUICK))

test: $(VENV)/.test
	$(BIN)/python $(PYTEST)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

# The tools for testing are added afterwards, so that they are not held to their oldest.
oldest: $(VENV)/.compatibility
	$(BIN)/uv venv --allow-existing --python $(OLDEST) .venv-$@
	$(BIN)/uv pip install --python .venv-$@ --resolution lowest-direct --editable '.[torch,dask]'
	$(BIN)/uv pip install --python .venv-$@ --editable '.[test-tools]'
	.venv-$@/bin/python $(PYTEST)

newest: $(VENV)/.compatibility
	$(BIN)/uv venv --allow-existing --python $(NEWEST) .venv-$@
	$(BIN)/uv pip install --python .venv-$@ --upgrade --editable '.[torch,test-tools]'
	.venv-$@/bin/python $(PYTEST)

benchmarks: $(VENV)/.benchmarks
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done
	for name in $(LONG); do $(BIN)/python -m benchmarks.$$name out/$$name || exit; done

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(addprefix $(VENV)/.,test lint benchmarks): $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '$(TORCH)' --editable '.[$*]'
	touch $@ $(VENV)/.package

$(addprefix $(VENV)/.,docs compatibility): $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	touch $@ $(VENV)/.package
