RECIPE ?= smollm2-135m-g32
PYTHON ?= python3
TORCH := torch==2.13.0
VENV := .venv
INTEROP := .venv-interop

.PHONY: quantize install lint test test-interop accuracy zoo healthy zoo-repair bench-repair

# set -f: the brackets of validate.tp=[1,2] are no file pattern.
quantize: install
	@set -f; $(VENV)/bin/quantgate quantize "$(RECIPE)" $(ARGS)

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(TORCH) --editable '.[dev]'
	@touch $@

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy -p quantgate

test: install
	@set -f; $(VENV)/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

# gptqmodel patches libraries on import and pins its own numpy, so it gets an environment of its own.
$(INTEROP)/.installed: tests/interop/requirements.txt
	$(PYTHON) -m venv $(INTEROP)
	$(INTEROP)/bin/pip install --quiet $(TORCH)
	$(INTEROP)/bin/pip install --quiet $(TORCH) --requirement $<
	@touch $@

test-interop: install $(INTEROP)/.installed
	INTEROP_PYTHON=$(abspath $(INTEROP))/bin/python $(VENV)/bin/pytest -m interop -rP tests/interop

# DATA is a folder with wikitext2-valid.txt and wikitext2-test.txt.
accuracy: install
	@set -f; $(VENV)/bin/python benchmarks/accuracy.py "$(DATA)" $(ARGS)

zoo: install
	@set -f; $(VENV)/bin/python benchmarks/zoo.py $(ARGS)

healthy: install
	@set -f; $(VENV)/bin/python benchmarks/healthy.py $(ARGS)

zoo-repair: install
	@set -f; $(VENV)/bin/python benchmarks/zoo_repair.py $(ARGS)

bench-repair: install
	@$(VENV)/bin/python benchmarks/repair_speed.py
