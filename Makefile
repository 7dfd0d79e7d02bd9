PYTHON ?= python3
BIN := .venv/bin
EXTRAS := rl,language,timm,diffusers,mlflow,wandb,lightning,transformers,schedulefree,joblib,slurm,optuna

.PHONY: run test test-slow test-lowest test-trainers lint benchmark

run: .venv/.core
	$(BIN)/python -m trainer $(or $(ARGS),+ema=warmup)

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: .venv/.dev
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

# Other trainers write runs and open our averages. Each is installed into a folder of its own.
test-trainers: .venv/.dev
	$(BIN)/python -m pytest tests/trainers/with_libraries.py $(ARGS)

# The tests again, with the lowest version that pyproject.toml allows of each dependency.
# Left out are those that need TRL's trainer, datasets 5, transformers 5, the small floats of
# safetensors 0.8, or a torch that compiles a view as one graph, which 2.9 does not.
NEWER := sft_trainers or older_checkpoints_go or costs_only_its_adapters or another_runs_averages
NEWER += or without_a_padding_token or arguments_from_arrow
NEWER += or (released and (language or lora or chats or documents or weights or text))
NEWER += or older_one_knows_its_chats or start_from_exports or own_metadata_keeps
NEWER += or (small_floats and safetensors) or six_bit_floats or compiled_once_and_whole
test-lowest: | $(BIN)/python
	$(BIN)/python -m pip install uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --python .venv/lowest --resolution lowest-direct -e ".[$(EXTRAS)]"
	$(BIN)/uv pip install --python .venv/lowest pytest pytest-xdist hypothesis ema-pytorch torch-ema
	.venv/lowest/bin/python -m pytest -n 2 -m "not slow" -k "not ($(NEWER))" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.dev
	for name in $(or $(ARGS),update counts memory sharding zero reference view loop text start sweep posthoc error average auto rivals); do \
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
