# make book [PROFILE=smoke|quick|paper] [ARGS="-p subset_sizes 50,100"]
PYTHON ?= python3
PROFILE ?= quick
MAKEFLAGS += --no-print-directory

# In the conda environment of environment.yml, use that. Anywhere else, make .venv.
ifeq ($(notdir $(CONDA_PREFIX)),hcbm)
BIN := $(CONDA_PREFIX)/bin
else
BIN := .venv/bin
INSTALLED := .venv/installed
endif

PYTEST := OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: book test test-slow verify lint notebooks install

book: $(INSTALLED)
	@"$(BIN)/python" -m hcbm book --profile $(PROFILE) $(ARGS)

test: $(INSTALLED)
	$(PYTEST) -m "not slow" $(ARGS)

# Those that start other processes, build the book or read real data.
test-slow: $(INSTALLED)
	$(PYTEST) -m slow $(ARGS)

# Two of the cheapest recorded runs.
verify: $(INSTALLED)
	"$(BIN)/python" -m hcbm verify --rows 2 --where classes=10 --where size=50 --where model=cbm_res

lint: $(INSTALLED)
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# Bring each chapter's .ipynb into step with its .py.
notebooks: $(INSTALLED)
	"$(BIN)/jupytext" --quiet --update --to ipynb notebooks/*.py

install: $(INSTALLED)

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
