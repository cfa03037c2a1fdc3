PYTHON ?= python3
BIN := .venv/bin

.PHONY: run install lint bytecode test-quick test test-slow test-macos-path test-processes test-all test-gpu benchmark

run: .venv/.installed-core
	$(BIN)/uvicorn app.main:app

install: .venv/.installed-dev

# The types are checked for this platform and for macOS at once, since mypy uses one core.
lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin & $(BIN)/mypy; here=$$?; wait $$! && exit $$here

# The tests start hundreds of servers. Under PYTHONDONTWRITEBYTECODE, each would compile the source again.
bytecode: .venv/.installed-test
	$(BIN)/python -m compileall -q app relight workers

# Each test of `make test` that needs no server.
test-quick: bytecode
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" --quick

# The tests often wait on a server, so it takes three processes to keep two cores busy.
test: bytecode
	$(BIN)/pytest -n 3 --dist loadfile -m "not slow"

# Needs the programs that .ci/install-tools installs.
test-slow: .venv/.installed-dev bytecode
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder -m slow -rfEs

# The fault tests as macOS has them: spawn, and no /proc, affinity or unshare.
test-macos-path: bytecode
	_RELIGHT_PLATFORM=darwin $(BIN)/pytest -n 3 --dist loadfile -m "not slow" tests/faults

# The conformance suite, against two server processes.
test-processes: bytecode
	SERVER_PROCESSES=2 $(BIN)/pytest -n 3 --dist loadfile -m "not slow" tests/conformance

test-all: test test-macos-path test-processes test-slow

# Each fast path, generation and recovery on this machine's GPU, or else rehearsed on its CPU. Prints a table.
# No check starts after six minutes, and none runs for more than two.
test-gpu: .venv/.installed-hub,test bytecode
	$(BIN)/pytest tests/gpu --quiet --tb=short --session-timeout 360 --timeout 120

# Needs wrk and Java, and a machine with nothing else to do.
benchmark: .venv/.installed-dev
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each set of extras, so that a target installs only what it needs, and only once.
# pip would compile on one core, and the libraries' own tests too. Like pip, we pass over files that do not compile.
.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".$(if $(filter core,$*),,[$*])"
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	touch $@ .venv/.installed-core $(if $(filter-out core,$*),.venv/.installed-test)
