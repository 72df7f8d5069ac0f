PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Compiling every module of torch and transformers takes longer than installing them.
INSTALL := $(BIN)/pip install -q --no-compile
# So Python must keep those that it compiles, or each process that the tests start would compile them again.
unexport PYTHONDONTWRITEBYTECODE
TORCH_VERSION := 2.13.0
TORCH := torch==$(TORCH_VERSION)
# The lock file. pip takes it as constraints, which fix versions and install nothing by themselves.
LOCK := constraints.txt
UV := uv==0.13.15
OLDEST_VLLM := 0.33.0
NEWEST_VLLM := 0.36.0
VLLM_VERSIONS := $(OLDEST_VLLM) $(NEWEST_VLLM)
ON_OLDEST := tests/convert/test_stock_loaders.py -m every_release
ON_NEWEST := -n 2 --dist worksteal
PACKAGE := -e .

.PHONY: demo test test-vllm test-vllm-gpu test-install lint format hooks lock

# Sized for five minutes on two cores, where two ranks are faster than two threads. A real run needs far more tokens.
DEMO_RANKS = $(shell nvidia-smi >/dev/null 2>&1 || echo --devices cpu,cpu)
demo: $(VENV)/.installed
	$(BIN)/m3q quantize --size 685MB --effort fast --calib builtin --samples 4 --seq-len 256 \
		$(DEMO_RANKS) -o demo-output
	$(BIN)/m3q chat demo-output --prompt "In one sentence, why is the sky blue?" --max-tokens 80
	$(BIN)/m3q eval demo-output --tasks kl --seq-len 128 --limit 5 -o demo-report

test: lint
	$(BIN)/pytest -q -n 2

# Each vLLM pins its own transformers and compressed-tensors, so each has its own environment, outside the lock.
test-vllm:
	ln -sfn .venv-vllm-$(NEWEST_VLLM) .venv-vllm
	$(MAKE) --jobs --output-sync $(VLLM_VERSIONS:%=test-vllm-%)

test-vllm-%:
	$(MAKE) VENV=.venv-vllm-$* VLLM=$* .venv-vllm-$*/.installed-vllm
	.venv-vllm-$*/bin/python -m pytest -q tests/vllm $(if $(filter $*,$(OLDEST_VLLM)),$(ON_OLDEST),$(ON_NEWEST))

# Stock vLLM, with its own torch and kernels. FLAGS go to the benchmarks, which by default need 24 GB of GPU memory.
test-vllm-gpu: .venv-gpu/.installed-gpu
	.venv-gpu/bin/python -c 'import torch; torch.cuda.init()'
	.venv-gpu/bin/python -m pytest -q -n 2 tests/vllm/test_gpu.py
	for family in m2 m3; do \
		.venv-gpu/bin/python -m benchmarks.vllm_decode $$family int $(FLAGS) && \
		.venv-gpu/bin/python -m benchmarks.vllm_decode $$family trellis --dense-bits 6 --head-bits 8 $(FLAGS) || exit; \
	done

.venv-gpu/.installed-gpu: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install -q vllm==$(NEWEST_VLLM) pytest pytest-xdist $(PACKAGE)
	touch $@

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

hooks: $(VENV)/.installed-dev
	$(BIN)/pre-commit install

# One resolution for every platform and Python. Pins stay where they can; UPGRADE=--upgrade moves them all.
lock:
	$(PYTHON) -m venv .venv-lock
	.venv-lock/bin/pip install -q $(UV)
	echo $(TORCH) | .venv-lock/bin/uv pip compile -q pyproject.toml --extra dev --constraints - $(UPGRADE) \
		--universal --python-version 3.11 --no-annotate --custom-compile-command 'make lock' -o $(LOCK)

# On Linux, pip's default torch is a CUDA build of several GB. Without a GPU, look for a CPU build
# first where pip looks anyway, then at PyTorch's own index. Its dependencies come later, at their pins.
$(VENV)/.torch-$(TORCH_VERSION):
	$(PYTHON) -m venv $(VENV)
	if [ -z "$(CUDA)" ] && [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(INSTALL) --no-deps '$(TORCH)+cpu' 2>/dev/null || \
		$(INSTALL) --no-deps '$(TORCH)+cpu' --retries 1 --timeout 15 \
			--index-url https://download.pytorch.org/whl/cpu || \
		{ echo "No CPU build of torch was found. Add CUDA=1 to take the CUDA build, of several GB."; exit 1; }; \
	fi
	touch $@

$(VENV)/.installed: pyproject.toml $(LOCK) $(VENV)/.torch-$(TORCH_VERSION)
	$(INSTALL) $(LOCK:%=-c %) $(TORCH) $(PACKAGE)
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(LOCK) $(VENV)/.torch-$(TORCH_VERSION)
	$(INSTALL) $(LOCK:%=-c %) $(TORCH) -e '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-vllm: pyproject.toml tests/vllm/kernels/pyproject.toml tests/vllm/requirements.py \
		$(VENV)/.torch-$(TORCH_VERSION)
	$(INSTALL) --no-deps vllm==$(VLLM)
	$(BIN)/python tests/vllm/requirements.py > $(VENV)/vllm-requirements.txt
	$(INSTALL) --no-warn-conflicts $(TORCH) -r $(VENV)/vllm-requirements.txt $(PACKAGE) -e tests/vllm/kernels
	touch $@
