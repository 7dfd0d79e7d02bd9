PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow lint benchmark

run: .venv/.core
	$(BIN)/python -m trainer $(or $(ARGS),+ema=warmup)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: .venv/.dev
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.dev
	for name in $(or $(ARGS),update counts memory sharding view loop sweep posthoc error average auto); do \
		$(BIN)/python -m benchmarks.$$name || exit 1; \
	done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/.core
