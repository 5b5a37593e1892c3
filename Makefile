VENV ?= .venv
BIN := $(VENV)/bin
SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && break; done)

.PHONY: train install dev test test-promises test-all test-lowest lint bench check-gpu bench-gpu

train: install  ## the default experiment; add settings with ARGS="lr=1e-3"
	$(BIN)/python train.py $(ARGS)

install: $(VENV)/.installed
dev: $(VENV)/.installed-dev

test: dev
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

test-promises: dev  ## the slow tests of what docs/guarantees.md says
	$(BIN)/pytest -n 2 -m slow -k "not inductor and not ties_with_adamw" \
		tests/training tests/releases tests/cli tests/comparison/test_scaling.py \
		tests/tasks/test_distill.py tests/tasks/test_everything.py \
		tests/data/test_template.py::test_the_same_on_the_templates_that_trl_ships $(ARGS)

test-all: dev
	$(BIN)/pytest -n 2 $(ARGS)

# The peers that tests compare with need newer libraries, so the tests that import one are left out.
LOWEST := $(VENV)/lowest
test-lowest: | $(BIN)/pip  ## on the lowest versions that pyproject.toml accepts, with Python 3.11
	$(BIN)/python -m venv $(LOWEST)
	sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml > $(LOWEST)/versions.txt
	$(LOWEST)/bin/pip install --quiet -c $(LOWEST)/versions.txt -e ".[cluster,gguf]" pytest pytest-xdist
	$(LOWEST)/bin/pytest -n 2 -m "not slow" $(ARGS) $$(grep -rLE --include='test_*.py' \
		'import.*(transformers|luminamoon|soundfile|peft|openai|jsonschema)|from (transformers|luminamoon|compressed_tensors|trl|lm_eval|tests.(templates|speech|servers|checkpoints|other_architectures))' tests)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# docs/performance.md explains these two.
PEERS := $(VENV)/peers
LLMCOMPRESSOR ?= $(PEERS)/llmcompressor/bin/python
CALIBRATION ?= $(PEERS)/docs.txt
TEST_TEXT ?= $(PEERS)/source.txt
SFT := benchmarks/sft.py $(if $(CHATS),--data $(CHATS))

bench: dev $(LLMCOMPRESSOR) $(CALIBRATION) $(TEST_TEXT)
	@command -v llama-bench >/dev/null || { echo "make bench needs llama.cpp's programs on the PATH."; exit 1; }
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/optimizer.py
	$(BIN)/python benchmarks/tiny_step.py
	$(BIN)/python benchmarks/own_part.py
	$(BIN)/python benchmarks/one_run.py
	$(BIN)/python benchmarks/small_runs.py
	$(BIN)/python benchmarks/busy.py
	$(BIN)/python benchmarks/launches.py
	$(BIN)/python benchmarks/decode.py
	$(BIN)/python benchmarks/decode_gguf.py
	$(BIN)/python benchmarks/decode_many.py
	$(BIN)/python benchmarks/attention.py
	$(BIN)/python benchmarks/pretrain.py
	$(BIN)/python benchmarks/pretrain.py --precision bf16
	$(BIN)/python $(SFT)
	$(BIN)/python $(SFT) --lora
	$(if $(PAIRS),$(BIN)/python benchmarks/dpo.py $(PAIRS) --lora)
	$(if $(QUESTIONS),$(BIN)/python benchmarks/harness.py $(QUESTIONS))
	$(BIN)/python benchmarks/grpo.py
	$(BIN)/python benchmarks/grpo.py --tokens 128
	$(BIN)/python benchmarks/serve.py
	$(BIN)/python benchmarks/quantize.py $(CALIBRATION) $(TEST_TEXT) --types int4_gptq --peer $(LLMCOMPRESSOR)

check-gpu: dev  ## every GPU path against the CPU, in ten minutes, into outputs/check-gpu.txt
	$(BIN)/python benchmarks/gpu.py check $(ARGS)

bench-gpu: dev  ## the same for the benchmarks, into outputs/bench-gpu.txt
	$(BIN)/python benchmarks/gpu.py bench $(ARGS)

# llm-compressor pins its own transformers, so it has its own environment.
$(PEERS)/%/bin/python: | $(BIN)/pip
	$(BIN)/python -m venv $(PEERS)/$*
	$@ -m pip install --quiet $(shell grep ^torch== constraints.txt) $* || { rm -r $(PEERS)/$*; exit 1; }

$(PEERS)/docs.txt: | $(BIN)/pip
	mkdir -p $(PEERS) && cat docs/*.md > $@

$(PEERS)/source.txt: | $(BIN)/pip
	mkdir -p $(PEERS) && cat lmexp/models/*.py > $@

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "lmexp needs Python 3.11, 3.12 or 3.13. Install one from python.org" \
		"or with 'uv python install 3.13', or name yours: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	@touch $@ $(VENV)/.installed
