# `make demo` and `make test` install what they need into .venv/ on first use.

.DEFAULT_GOAL := demo
PYTHON ?= python3
BIN := .venv/bin

# SGLang depends on a pre-release. Without bytecode, each of its processes imports twice as slowly.
INSTALL_INTO := $(BIN)/uv pip install --prerelease=allow --compile-bytecode --python
INSTALL := $(INSTALL_INTO) $(BIN)/python
EVERYTHING := --editable '.[serve,train,plot,dev]'

# The two tested versions of SGLang. The newer one lies beside the older, on its dependencies.
SGLANG := sglang==0.5.23
NEWER := .venv/sglang-1.0.1
# The slow tests install it again on its own dependencies, but for these. No CPU test needs them,
# except the parsers' two, for which those of 0.5.23 stand in.
NEWER_VENV := .venv/with-1.0.1
UNUSED := nccl-extensions sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe sgl-fa3 sgl-flash-mla \
	sglang-kernel tml-renderers
# Other projects' code and chat templates that the slow tests run against.
PEERS := .venv/peers

# In the order of the folders, so that the long files start first.
IN_ORDER := --numprocesses 2 --dist loadfile --no-loadscope-reorder
PYTEST := $(BIN)/pytest $(IN_ORDER)

.PHONY: demo test test-slow lint

demo: .venv/.serve-installed
	$(BIN)/sgl-eagle3 demo

test: lint $(NEWER)/.installed
	$(PYTEST) -m 'not slow'
	PYTHONPATH=$(CURDIR)/$(NEWER) $(PYTEST) -m 'both_versions and not slow'

test-slow: .venv/.dev-installed $(addsuffix /.installed,$(NEWER) $(NEWER_VENV) $(PEERS))
	PYTHONPATH=$(CURDIR)/$(PEERS) $(NEWER_VENV)/bin/pytest $(IN_ORDER) \
		-m 'both_versions or both_versions_when_slow'
	PYTHONPATH=$(CURDIR)/$(PEERS) $(PYTEST) -m slow

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.serve-installed: setup.py | $(BIN)/uv
	$(INSTALL) --editable '.[serve]' $(SGLANG)
	touch $@

.venv/.dev-installed: setup.py | $(BIN)/uv
	$(INSTALL) $(EVERYTHING) $(SGLANG)
	touch $@ .venv/.serve-installed

$(NEWER)/.installed: | $(BIN)/uv
	$(INSTALL) --no-deps --target $(@D) sglang==1.0.1 blake3 'meteorjson<4'
	touch $@

$(NEWER_VENV)/.installed: setup.py | $(BIN)/uv
	$(BIN)/uv venv --allow-existing --python $(BIN)/python $(@D)
	printf '%s\n' $(UNUSED) > $(@D)/unused.txt
	$(INSTALL_INTO) $(@D)/bin/python --excludes $(@D)/unused.txt $(EVERYTHING) sglang==1.0.1
	$(INSTALL_INTO) $(@D)/bin/python --no-deps deepseek-recipe==0.2.0 tml-renderers==0.1.0
	touch $@

$(PEERS)/.installed: Makefile | $(BIN)/uv
	$(INSTALL) --no-deps --target $(@D) mooncake-transfer-engine-non-cuda sglang-router==0.3.2 \
		speculators==0.9.0 hs-connectors==0.9.0 pydantic-settings python-dotenv trl==1.20.0
	touch $@
