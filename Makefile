# Only from the command line, since a shell may well export a MODEL for something else.
GIVEN_MODEL := $(if $(filter command,$(firstword $(origin MODEL))),$(MODEL))
TARGET := $(if $(RECIPE),"$(RECIPE)" $(if $(GIVEN_MODEL),"model=$(MODEL)"),"$(or $(GIVEN_MODEL),smollm2-135m-g32)")
RECIPE ?= smollm2-135m-g32
SUITE ?= default
FOLDER ?= outputs/$(RECIPE)
OUT ?= outputs/gpu-check
PYTHON ?= python3
TORCH := torch==2.13.0
TORCHS_TRITON := triton==3.7.1
VENV := .venv
INTEROP := .venv-interop
OLDEST := .venv-oldest
ENGINE := .venv-vllm
LOADER := .venv-loader
VLLM_VERSION ?= $(shell sed -n '1s/{"vllm": "\([^"]*\)".*/\1/p' quantgate/model/structure/vllm_types.json)
# Name your own build of vLLM for CPUs here, and none is installed.
VLLM ?= $(abspath $(ENGINE))/bin/vllm
# Name a Python of your own here for gpu-check, bench and the GPU's tests. docs/guides/gpu.md says what it needs.
KERNEL_PYTHON ?= $(VENV)/bin/python
PYTEST := $(VENV)/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
BENCHMARKS := $(sort $(basename $(notdir $(shell grep -l '^if __name__' benchmarks/*.py | grep -v gpu_))))

.PHONY: help quantize push nightly install lint test test-slow test-with gpu-check bench vllm-table

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12
	@echo; echo "ARGS passes further arguments. The benchmarks are: $(BENCHMARKS)" | fold -s -w 110

# set -f: the brackets of validate.tp=[1,2] are no file pattern.
quantize: install ## Quantize MODEL or RECIPE, or MODEL by RECIPE, and put it through the gate
	@set -f; $(VENV)/bin/quantgate quantize $(TARGET) $(ARGS)

push: install ## Send the accepted weights in FOLDER to the Hub's repository REPO
	@set -f; $(VENV)/bin/quantgate push "$(FOLDER)" $(if $(REPO),"repo=$(REPO)") $(ARGS)

nightly: install ## Run SUITE, and compare each entry with its last good night
	@set -f; $(VENV)/bin/quantgate nightly "$(SUITE)" $(ARGS)

install: $(VENV)/.installed ## Install quantgate in .venv, as every other target does when it needs to

lint: install ## Run ruff, mypy and the check of the packages' layers
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy -p quantgate
	$(VENV)/bin/lint-imports --no-cache

test: install ## Run the quick tests
	@set -f; $(PYTEST) $(ARGS)

test-slow: install ## Run the other tests that need nothing else installed
	@set -f; $(PYTEST) -m "slow and not loader" $(ARGS)

OWN_PYTHON := $(if $(filter $(VENV)/%,$(KERNEL_PYTHON)),install)
OWN_ENGINE := $(if $(filter file,$(origin VLLM)),$(ENGINE)/.installed)
NEEDS_oldest := $(OLDEST)/.installed
NEEDS_loader := install $(LOADER)/.$(VLLM_VERSION)
NEEDS_interop := install $(INTEROP)/.installed
NEEDS_engine := install $(OWN_ENGINE)
NEEDS_gpu := $(OWN_PYTHON)
NEEDS_servers := $(OWN_ENGINE)
NEEDS_standard_job := $(patsubst benchmarks/peers/%.txt,.venv-%/.installed,$(wildcard benchmarks/peers/*.txt))
TEST_oldest = PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) --disable-plugin-autoload -p xdist -m "" \
	$(addprefix tests/test_,forward.py gradients.py types.py types_proved.py types_repaired.py towers.py) benchmarks/test_kernel_report.py
TEST_loader = LOADER_PYTHON=$(abspath $(LOADER))/bin/python $(PYTEST) -m loader tests/loader
TEST_interop = INTEROP_PYTHON=$(abspath $(INTEROP))/bin/python $(VENV)/bin/pytest -m interop -rP tests/interop
TEST_engine = VLLM="$(VLLM)" $(VENV)/bin/pytest -m engine -rs tests/engine
TEST_gpu = $(KERNEL_PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'There is no GPU.')" \
	&& $(KERNEL_PYTHON) -m pytest --noconftest tests/test_kernels.py tests/test_kernels_gpu.py

test-with: $(NEEDS_$(NAME)) ## Run the tests that need NAME=oldest (libraries), loader, engine, interop or gpu
	@set -f; $(or $(TEST_$(NAME)),$(error NAME must be oldest, loader, engine, interop or gpu)) $(ARGS)

gpu-check: $(OWN_PYTHON) ## Check and measure the whole GPU path, into the folder OUT
	@$(KERNEL_PYTHON) benchmarks/gpu_check.py "$(OUT)" $(ARGS)

bench: $(OWN_PYTHON) $(NEEDS_$(NAME)) ## Run the benchmark NAME
	$(if $(filter $(NAME),$(BENCHMARKS)),,$(error NAME must be one of: $(BENCHMARKS)))
	@set -f; PATH="$(dir $(VLLM)):$$PATH" PYTHONPATH=$(CURDIR) $(KERNEL_PYTHON) benchmarks/$(NAME).py $(ARGS)

vllm-table: $(NEEDS_loader) ## Write the table of vLLM's model types anew, for VLLM_VERSION
	@PYTHONPATH=$(CURDIR) $(VENV)/bin/python tests/loader/survey.py $(LOADER)/bin/python $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(TORCH) --editable '.[dev]'
	@touch $@

# vLLM pins an older transformers than we test, and torch's CUDA build an older Triton. Both come from this folder.
$(OLDEST)/.installed: $(VENV)/.installed Makefile
	$(VENV)/bin/pip install --quiet --upgrade --target $(@D) transformers==5.17.0 $(TORCHS_TRITON)
	@touch $@

# Other tools patch libraries on import and pin their own versions, so each gets an environment of its own.
define make-environment
$(PYTHON) -m venv --clear $(@D)
$(@D)/bin/pip install --quiet $(TORCH)
endef

$(INTEROP)/.installed: tests/interop/requirements.txt
	$(make-environment)
	$(@D)/bin/pip install --quiet $(TORCH) --requirement $<
	@touch $@

.venv-%/.installed: benchmarks/peers/%.txt
	$(make-environment)
	$(@D)/bin/pip install --quiet $(TORCH) --requirement $<
	@touch $@

$(ENGINE)/.installed: tests/engine/install_vllm.py
	$(make-environment)
	$(@D)/bin/python $<
	@touch $@

$(LOADER)/.$(VLLM_VERSION): tests/loader/install_vllm.py
	$(make-environment)
	$(@D)/bin/python $< $(VLLM_VERSION)
	@touch $@
