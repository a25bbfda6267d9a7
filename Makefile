# `make demo` and `make test` install what they need into .venv/ on first use.

PYTHON ?= python3
BIN := .venv/bin

# SGLang depends on a pre-release. Without bytecode, each of its processes imports twice as slowly.
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --prerelease=allow --compile-bytecode

.PHONY: demo test lint

demo: .venv/.serve-installed
	$(BIN)/sgl-eagle3 demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.serve-installed: setup.py | $(BIN)/uv
	$(INSTALL) --editable '.[serve]'
	touch $@

.venv/.dev-installed: setup.py | $(BIN)/uv
	$(INSTALL) --editable '.[serve,train,plot,dev]'
	touch $@ .venv/.serve-installed
