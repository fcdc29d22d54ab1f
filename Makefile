PYTHON_VERSION := $(shell cat .python-version)
# An interpreter's path or version. uv finds it, and downloads it if the machine has none.
PYTHON ?= $(PYTHON_VERSION)
BIN := .venv/bin
ENVIRONMENT := .venv/python-$(PYTHON_VERSION)
UV := $(CURDIR)/.venv-uv/bin/uv
INSTALL := "$(UV)" pip install --python $(BIN)/python --compile-bytecode
PYTEST := UV="$(UV)" $(BIN)/pytest -n 2 --dist=worksteal

.PHONY: demo test test-all lint docs peers

demo: .venv/installed
	$(BIN)/t2r train --gin_configs=configs/pose_regression.gin

test: .venv/installed-dev
	$(PYTEST) -m "not exhaustive"

test-all: .venv/installed-dev
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual and the API reference, in site/.
docs: .venv/installed-dev
	$(BIN)/python scripts/write_command_reference.py
	$(BIN)/zensical build --clean --strict

# What the benchmarks compare against.
peers: .venv/installed
	$(INSTALL) --editable ".[video,zarr]" --group peers

# Inside this directory, pyenv's python3 fails unless pyenv has the version in .python-version.
.venv-uv/installed:
	cd / && python3 -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/pip install --quiet "uv>=0.14"
	touch $@

$(ENVIRONMENT): | .venv-uv/installed
	"$(UV)" venv --quiet --clear --seed --python "$(PYTHON)" .venv
	touch $@

.venv/installed: pyproject.toml $(ENVIRONMENT) | .venv-uv/installed
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml $(ENVIRONMENT) | .venv-uv/installed
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/installed
