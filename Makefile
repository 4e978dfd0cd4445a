PYTHON ?= python3
BIN := .venv/bin
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
CUDA_COMPILER := $(shell command -v nvcc)

# llama-cpp-python is compiled on install. It can use a GPU only if the CUDA toolkit is there too.
# CMAKE_ARGS is split at spaces, so a path that has one is left out.
LEAN := -DLLAVA_BUILD=OFF $(if $(word 2,$(CURDIR)),,-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/llama.cmake)
ifeq ($(GPU),0)
  export CMAKE_ARGS ?= $(LEAN)
else
  RUN_EXTRAS := .venv/with-vllm
  export CMAKE_ARGS ?= $(LEAN) $(if $(CUDA_COMPILER),-DGGML_CUDA=on)
endif

.PHONY: run test test-full test-slow lint bench soak

run: .venv/installed $(RUN_EXTRAS)
	exec $(BIN)/fleetserve up

test: lint
	$(BIN)/pytest -m "not slow" $(PYTEST_ARGS)

test-full: test test-slow

test-slow: .venv/with-dev
	tests/support/install_vllm.sh
	$(BIN)/pytest -m slow $(PYTEST_ARGS)

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/with-bench
	tests/support/install_vllm.sh
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.compare.report

soak: .venv/with-dev
	$(BIN)/python -m benchmarks.soak

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Fleetserve needs Python 3.11 or newer. Name one, as in: make run PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing. The first time, llama.cpp is compiled, which takes several minutes."
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/with-%: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@
