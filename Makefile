PYTHON ?= python3
BIN := .venv/bin

.PHONY: run install test test-all lint

run: .venv/.installed-core
	$(BIN)/uvicorn app.main:app

install: .venv/.installed-dev

test: .venv/.installed-test
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-all: .venv/.installed-dev test
	$(BIN)/pytest -m slow

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each set of extras, so that a target installs only what it needs, and only once.
.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
