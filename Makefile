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
VLLM ?= $(abspath $(ENGINE))/bin/vllm
PYTEST := $(VENV)/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
TYPE_TESTS := $(addprefix tests/test_,any_model.py entries.py towers.py model.py)
PEERS := $(patsubst benchmarks/peers/%.txt,.venv-%/.installed,$(wildcard benchmarks/peers/*.txt))

.PHONY: quantize push nightly install lint test test-interop test-gpu kernel-report bench bench-kernels zoo healthy zoo-repair bench-repair \
	rehearse bench-depth kills gpu-check projection bench-audit families test-slow test-oldest proofs test-engine bench-servers bench-gate bench-memory \
	test-loader vllm-table

# set -f: the brackets of validate.tp=[1,2] are no file pattern.
quantize: install
	@set -f; $(VENV)/bin/quantgate quantize "$(RECIPE)" $(ARGS)

push: install
	@set -f; $(VENV)/bin/quantgate push "$(FOLDER)" $(if $(REPO),"repo=$(REPO)") $(ARGS)

nightly: install
	@set -f; $(VENV)/bin/quantgate nightly "$(SUITE)" $(ARGS)

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(TORCH) --editable '.[dev]'
	@touch $@

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy -p quantgate
	$(VENV)/bin/lint-imports --no-cache

test: install
	@set -f; $(PYTEST) $(ARGS)

test-slow: install
	@set -f; $(PYTEST) -m "slow and not loader" $(ARGS)

# vLLM pins an older transformers than we test, and torch's CUDA build an older Triton. Both come from this folder.
$(OLDEST)/.installed: $(VENV)/.installed Makefile
	$(VENV)/bin/pip install --quiet --upgrade --target $(@D) transformers==5.17.0 $(TORCHS_TRITON)
	@touch $@

test-oldest: $(OLDEST)/.installed
	@set -f; PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) --disable-plugin-autoload -p xdist -m "" $(TYPE_TESTS) \
		tests/test_kernel_report.py $(ARGS)

# Other tools patch libraries on import and pin their own versions, so each gets an environment of its own.
define make-environment
$(PYTHON) -m venv $(@D)
$(@D)/bin/pip install --quiet $(TORCH)
$(@D)/bin/pip install --quiet $(TORCH) --requirement $<
@touch $@
endef

$(INTEROP)/.installed: tests/interop/requirements.txt
	$(make-environment)

.venv-%/.installed: benchmarks/peers/%.txt
	$(make-environment)

test-interop: install $(INTEROP)/.installed
	INTEROP_PYTHON=$(abspath $(INTEROP))/bin/python $(VENV)/bin/pytest -m interop -rP tests/interop

$(ENGINE)/.installed: tests/engine/install_vllm.py
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(@D)/bin/python $<
	@touch $@

# VLLM=PROGRAM takes your own build for CPUs.
test-engine bench-servers: install $(if $(filter file,$(origin VLLM)),$(ENGINE)/.installed)

test-engine:
	@set -f; VLLM="$(VLLM)" $(VENV)/bin/pytest -m engine -rs tests/engine $(ARGS)

bench-servers:
	@PATH="$(dir $(VLLM)):$$PATH" $(VENV)/bin/python benchmarks/servers.py $(ARGS)

$(LOADER)/.$(VLLM_VERSION): tests/loader/install_vllm.py
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet $(TORCH)
	$(@D)/bin/python $< $(VLLM_VERSION)
	@touch $@

test-loader: install $(LOADER)/.$(VLLM_VERSION)
	@set -f; LOADER_PYTHON=$(abspath $(LOADER))/bin/python $(PYTEST) -m loader tests/loader $(ARGS)

# VLLM_VERSION=X brings the table up to that vLLM. ARGS may name the only types to redo.
vllm-table: install $(LOADER)/.$(VLLM_VERSION)
	@$(VENV)/bin/python tests/loader/survey.py $(LOADER)/bin/python $(ARGS)

# KERNEL_PYTHON=python3 runs these four in an environment of your own; docs/gpu.md says what it needs.
KERNEL_PYTHON ?= $(VENV)/bin/python
KERNELS := PYTHONPATH=. $(KERNEL_PYTHON)
test-gpu kernel-report bench-kernels gpu-check: $(if $(filter $(VENV)/%,$(KERNEL_PYTHON)),install)

test-gpu:
	@$(KERNELS) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'There is no GPU.')"
	$(KERNELS) -m pytest --noconftest tests/test_kernels.py tests/test_kernels_gpu.py $(ARGS)

kernel-report:
	@$(KERNELS) benchmarks/kernel_report.py $(ARGS)

bench-kernels:
	@$(KERNELS) benchmarks/kernel_speed.py $(ARGS)

gpu-check:
	@$(KERNEL_PYTHON) benchmarks/gpu_check.py "$(OUT)" $(ARGS)

projection: install
	@PYTHONPATH=tests $(VENV)/bin/python benchmarks/projection.py $(ARGS)

bench-memory: install
	@PYTHONPATH=tests $(VENV)/bin/python benchmarks/card_memory.py $(ARGS)

bench: install $(PEERS)
	@set -f; PYTHONPATH=tests $(VENV)/bin/python benchmarks/bench.py $(ARGS)

families: install
	@OMP_NUM_THREADS=1 $(VENV)/bin/python benchmarks/families.py $(ARGS)

zoo: install
	@set -f; $(VENV)/bin/python benchmarks/zoo.py $(ARGS)

healthy: install
	@set -f; $(VENV)/bin/python benchmarks/healthy.py $(ARGS)

zoo-repair: install
	@set -f; $(VENV)/bin/python benchmarks/zoo_repair.py $(ARGS)

proofs: install
	@set -f; $(VENV)/bin/python benchmarks/proofs.py $(ARGS)

rehearse: install
	@set -f; $(VENV)/bin/python benchmarks/rehearse.py $(ARGS)

bench-depth: install
	@set -f; $(VENV)/bin/python benchmarks/depth.py $(ARGS)

bench-gate: install
	@set -f; $(VENV)/bin/python benchmarks/gate_speed.py $(ARGS)

bench-audit: install
	@$(VENV)/bin/python benchmarks/audit_speed.py

kills: install
	@set -f; $(VENV)/bin/python benchmarks/kills.py $(ARGS)

bench-repair: install
	@$(VENV)/bin/python benchmarks/repair_speed.py
