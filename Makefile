MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find native benchmarks -name '*.cpp' -o -name '*.h')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE) $(shell find src -name '*.py')

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: serve test test-slow lint format

serve: .venv/installed
	$(BIN)/headway serve $(MODEL) $(ARGS)

test: .venv/dev
	$(BIN)/pytest -m 'not slow' $(ARGS)

test-slow: .venv/dev
	$(BIN)/pytest -m slow $(ARGS)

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
	$(BIN)/pip install -e '.[dev]'
	@touch $@ .venv/installed
