PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Compiling every module of torch and transformers takes longer than installing them.
INSTALL := $(BIN)/pip install -q --no-compile
# So Python must keep those that it compiles, or each process that the tests start would compile them again.
unexport PYTHONDONTWRITEBYTECODE
TORCH := torch==2.13.0
# The oldest supported release, and the newest.
VLLM_VERSIONS := 0.33.0 0.36.0
PACKAGE := -e .

.PHONY: demo test test-vllm test-install lint format

demo: $(VENV)/.installed
	$(BIN)/m3q quantize --bits 3.2 -o demo-output
	$(BIN)/python -m benchmarks.demo demo-output

test: lint
	$(BIN)/pytest -q -n 2

# Each vLLM pins its own transformers and compressed-tensors, so each has its own environment.
test-vllm:
	ln -sfn .venv-vllm-$(lastword $(VLLM_VERSIONS)) .venv-vllm
	$(MAKE) --jobs --output-sync $(VLLM_VERSIONS:%=test-vllm-%)

test-vllm-%:
	$(MAKE) VENV=.venv-vllm-$* VLLM=$* .venv-vllm-$*/.installed-vllm
	.venv-vllm-$*/bin/python -m pytest -q tests/vllm tests/convert/test_stock_loaders.py

# A wheel, and the committed tree through git, each in a new environment, alone and beside vLLM.
test-install: $(VENV)/.installed-dev
	M3Q_TEST_INSTALL=1 $(BIN)/pytest -q tests/install

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# On Linux, pip's default torch is a CUDA build of several GB. Without a GPU, look for a CPU build
# first where pip looks anyway, then at PyTorch's own index.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(INSTALL) '$(TORCH)+cpu' 2>/dev/null || \
		$(INSTALL) '$(TORCH)+cpu' --retries 1 --timeout 15 \
			--index-url https://download.pytorch.org/whl/cpu || \
		echo "No CPU build of torch was found, so the default build will be installed."; \
	fi
	touch $@

$(VENV)/.installed: pyproject.toml | $(VENV)/.torch
	$(INSTALL) $(PACKAGE)
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/.torch
	$(INSTALL) -e '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-vllm: pyproject.toml tests/vllm/kernels/pyproject.toml tests/vllm/requirements.py | $(VENV)/.torch
	$(INSTALL) --no-deps vllm==$(VLLM)
	$(BIN)/python tests/vllm/requirements.py > $(VENV)/vllm-requirements.txt
	$(INSTALL) --no-warn-conflicts $(TORCH) pytest -r $(VENV)/vllm-requirements.txt $(PACKAGE) -e tests/vllm/kernels
	touch $@
