PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Compiling every module of torch and transformers takes longer than installing them.
INSTALL := $(BIN)/pip install -q --no-compile
TORCH := torch==2.13.0

.PHONY: demo test lint format

demo: $(VENV)/.installed
	$(BIN)/m3q quantize --bits 3.2 -o demo-output
	$(BIN)/python -m benchmarks.demo demo-output

test: lint
	$(BIN)/pytest -q -n 2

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
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/.torch
	$(INSTALL) -e '.[dev]'
	touch $@ $(VENV)/.installed
