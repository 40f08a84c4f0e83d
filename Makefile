MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find native benchmarks -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE) $(shell find src -name '*.py')
KERNEL_TESTS := tests/cuda tests/native

export HF_HUB_DISABLE_TELEMETRY := 1
# The tests import little of what they install, and import that many times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-slow test-kernels test-system lint format

serve: .venv/installed
	$(BIN)/headway serve $(MODEL) $(ARGS)

test: .venv/dev
	$(BIN)/pytest -m 'not slow' $(ARGS)

test-slow: test-kernels test-system

test-kernels: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow $(KERNEL_TESTS) $(ARGS)

test-system: .venv/dev
	$(BIN)/pytest -m slow $(KERNEL_TESTS:%=--ignore=%) $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(NATIVE)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install -e .
	@touch $@

.venv/dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --no-compile -e '.[dev]'
	@touch $@ .venv/installed
