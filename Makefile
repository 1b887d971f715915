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

.PHONY: book test verify lint notebooks install

book: $(INSTALLED)
	@"$(BIN)/python" -m hcbm book --profile $(PROFILE) $(ARGS)

test: $(INSTALLED)
	"$(BIN)/python" -m pytest $(ARGS)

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
