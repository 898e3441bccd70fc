# Each target sets up what it needs in .venv. They need Python 3.11 or later and a C++20 compiler.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

NATIVE := $(shell find native -name '*.[ch]pp')

.PHONY: demo test lint bench build clean

demo: build .venv/group-demo
	$(BIN)/ringway run -n 2 examples/train.py

test: build .venv/group-test
	$(BIN)/pytest $(ARGS)

lint: build .venv/group-lint .venv/group-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/python .ci/tidy.py

bench: build .venv/group-bench
	$(BIN)/python -m benchmarks $(ARGS)

build: .venv/built

# Editable: Python changes take effect at once, and C++ changes at the next make.
.venv/built: .venv/group-build $(NATIVE) $(shell find CMakeLists.txt native -name CMakeLists.txt)
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	@touch $@

.venv/group-%: pyproject.toml | .venv/created
	$(BIN)/pip install --quiet --group $*
	@touch $@

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	@touch $@

clean:
	rm -rf .venv .peers build
