PYTHON ?= python3
BIN := .venv/bin

.PHONY: bench demo demo-azure azure-tools pdf-tools emulators test test-slow simulation soak docs lint install lock

demo: install
	$(BIN)/fiscalflow demo --output demo-output

demo-azure: .venv/.azure
	$(BIN)/python -m fiscalflow.sandbox.demo.azure

# Azure's emulators on fixed ports, for `func start`. Runs until interrupted.
emulators: .venv/.azure
	$(BIN)/python -m fiscalflow.sandbox.emulators

# Tests skip what this machine lacks, but not in CI. They install the emulators themselves.
test: .venv/.dev
	$(BIN)/pytest -q -rfEs -n 3 -m "not slow"

# The simulation's seeds and mutants, exhaustive sweeps, and the checks by slow outside tools.
test-slow: .venv/.dev $(if $(CI),azure-tools pdf-tools)
	$(BIN)/pytest -q -rfEs -n 2 -m slow

RUNS ?= 1
bench: .venv/.dev .venv-peers/.installed
	@$(BIN)/python -m benchmarks $(RUNS) $(NAME)

simulation: .venv/.dev
	$(BIN)/python -m tests.simulation $(FIRST_SEED:%=--first-seed %) $(SEEDS:%=--seeds %) $(MUTANT:%=--mutant %) $(JOBS:%=--jobs %)

soak: .venv/.dev
	$(BIN)/python -m tests.simulation.soak $(MINUTES:%=--minutes %)

# Regenerates docs/reference/ from the descriptions in the code.
docs: .venv/.dev
	$(BIN)/python -m docgen

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

# Bicep, and Python 3.14 with Microsoft's worker library. Needs micromamba, and 1 GB of disk.
azure-tools: .venv-worker/.installed

# veraPDF, which validates PDF/A. Needs micromamba, and 600 MB of disk.
pdf-tools: .venv-verapdf/.installed

# Needs uv. Its output holds no download addresses, unlike uv.lock.
lock:
	uv pip compile -q --upgrade --universal --python-version 3.14 --no-header --extra azure pyproject.toml -o requirements.txt
	uv pip compile -q --upgrade --universal --python-version 3.14 --no-header --no-annotate --all-extras -c requirements.txt \
		pyproject.toml -o requirements-dev.txt

# Recreated when the Python version changes, which replaces an environment of an earlier release.
.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("Use Python 3.14 or newer: make PYTHON=python3.15")'
	$(PYTHON) -m venv --clear .venv

.venv/.installed: pyproject.toml requirements.txt .venv/pyvenv.cfg
	$(BIN)/python -m pip install -q -c requirements.txt -e .
	touch $@

# fatoority has no wheel for 3.14 or later. The tests load only its C library, which works under any Python.
.venv/.dev: requirements-dev.txt .venv/.installed
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	$(BIN)/python -m pip install -q --upgrade --no-deps --only-binary :all: --python-version 3.13 \
		--target "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')" fatoority==0.5.0
	touch $@

.venv/.azure: .venv/.installed
	$(BIN)/python -m pip install -q -r requirements.txt
	touch $@

.venv-tools/.installed: .python-version
	rm -rf .venv-tools
	micromamba create -q -y -p "$(CURDIR)/.venv-tools" -c conda-forge bicep=0.29.47 dotnet=8 python=3.14
	touch $@

.venv-verapdf/.installed:
	rm -rf .venv-verapdf
	micromamba create -q -y -p "$(CURDIR)/.venv-verapdf" -c conda-forge verapdf=1.31.79
	touch $@

# What Azure installs, and nothing more: not even this project.
.venv-worker/.installed: requirements.txt .venv-tools/.installed
	.venv-tools/bin/python -m venv --clear .venv-worker
	.venv-worker/bin/python -m pip install -q -r requirements.txt
	touch $@

# The benchmarks' peers stay out of the product's environment.
.venv-peers/.installed: benchmarks/peers/requirements.txt .python-version
	$(PYTHON) -m venv --clear .venv-peers
	.venv-peers/bin/python -m pip install -q -r $<
	npm install --silent --ignore-scripts --prefix .venv-peers @restatedev/restate-server@1.8.1
	touch $@
