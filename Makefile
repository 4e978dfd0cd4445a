PYTHON ?= python3
BIN := .venv/bin
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
CUDA_COMPILER := $(shell command -v nvcc)
INSTALL := $(BIN)/pip install --constraint constraints.txt

# llama-cpp-python is compiled on install. It can use a GPU only if the CUDA toolkit is there too.
# CMAKE_ARGS is split at spaces, so a path that has one is left out.
LEAN := -DLLAVA_BUILD=OFF $(if $(word 2,$(CURDIR)),,-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/llama.cmake)
ifneq ($(GPU),0)
  RUN_EXTRAS := .venv/with-vllm
  CUDA_LLAMA := $(if $(CMAKE_ARGS),,$(CUDA_COMPILER))
endif
export CMAKE_ARGS ?= $(LEAN)
REBUILD_LLAMA := $(INSTALL) --no-cache-dir --no-deps llama-cpp-python

# To use an environment that has torch already, name it: make test-gpu GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python
GPU_SETUP := $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/with-dev)

# Tests run in two lanes, which share the cores, so idle threads must not spin. LANES=0 gives one.
LANES ?= 2
PYTEST = OMP_WAIT_POLICY=PASSIVE $(1)/bin/python -m pytest \
	--numprocesses $(LANES) --dist loadgroup --no-loadscope-reorder $(PYTEST_ARGS)

# The tests that touch the insides of transformers, peft or torch, or compare a family with them.
NEWEST_TESTS := $(addprefix tests/deployments/, \
	backends/hf adapters/test_against_peft.py backends/test_model_files.py executors models tokenization \
	speech/test_whisper.py vision/test_families.py \
	backends/llama/test_convert.py backends/llama/test_tokenizer.py \
	backends/onnx/test_embed.py backends/onnx/test_generate.py::test_the_export_is_made_once \
	files/test_transformers_catalog.py sizing/test_attention_memory.py sizing/test_model_shape.py \
	sleep/test_cycle.py text/test_response_template.py text/test_template.py) \
	--deselect tests/deployments/vision/test_families.py::test_smolvlm_equals_transformers

SLOW_INSTALLS := install-vllm install-codex install-ai_sdk

.PHONY: run test test-full test-slow test-newest test-installs test-gpu lint bench bench-gpu soak

run: .venv/installed $(RUN_EXTRAS)
	exec $(BIN)/fleetserve up

test: lint
	$(call PYTEST,.venv) -m "not slow"

test-full: test test-slow test-newest

test-slow: $(SLOW_INSTALLS)
	$(call PYTEST,.venv) -m slow

test-newest: install-newest
	$(call PYTEST,.venv-newest) $(NEWEST_TESTS)

test-installs: $(SLOW_INSTALLS) install-newest

install-%: .venv/with-dev
	tests/support/install_$*.sh

test-gpu: $(GPU_SETUP)
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest tests/gpu -rs $(PYTEST_ARGS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/with-bench
	tests/support/install_vllm.sh
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.compare.report

bench-gpu: $(GPU_SETUP)
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

soak: .venv/with-dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Fleetserve needs Python 3.11 or newer. Name one, as in: make run PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing. The first time, llama.cpp is compiled, which takes several minutes."
ifneq ($(CUDA_LLAMA),)
	@echo "Compiling llama.cpp for CUDA, with $(CUDA_COMPILER). That can take half an hour."
	CMAKE_ARGS="$(LEAN) -DGGML_CUDA=on" $(REBUILD_LLAMA) --verbose \
		|| echo "That CUDA toolkit cannot build llama.cpp, so it is built for the CPU."
endif
	$(INSTALL) --quiet --editable .
ifneq ($(CUDA_LLAMA),)
	@$(BIN)/python -c 'import llama_cpp' || { \
		echo "The CUDA build of llama.cpp does not load, so it is built for the CPU."; \
		$(REBUILD_LLAMA) --quiet --force-reinstall; }
endif
	@touch $@

.venv/with-%: .venv/installed
	$(INSTALL) --quiet --editable '.[$*]'
	@touch $@
