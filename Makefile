# Every target sets up .venv by itself. Choose an interpreter with `make PYTHON=python3.12 test`.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-long test-manual test-slow test-compilers lint bench docs

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(VENV)/installed
	$(BIN)/python examples/posterior.py
	$(BIN)/python examples/cpc_digits.py

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-long: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist loadfile -m "long and not slow" $(ARGS)

test-manual: $(VENV)/installed
	$(BIN)/pytest -n 2 -m manual tests/test_manual.py $(ARGS)

test-slow: $(VENV)/installed
	$(BIN)/pytest -n 2 -m slow $(ARGS)

# The CUDA and TPU compilers take gigabytes, so they get an environment of their own.
test-compilers:
	$(MAKE) VENV=$(VENV)-compilers $(VENV)-compilers/installed
	$(VENV)-compilers/bin/pip install --quiet "jax[cuda13,tpu]"
	JAX_PLATFORMS=cpu $(VENV)-compilers/bin/pytest -m accelerator --compile $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)

# pdoc sees only the names that jaxcpc has already loaded, hence the import.
docs: $(VENV)/installed
	$(BIN)/python -c "from jaxcpc import *; from pdoc.__main__ import cli; cli()" \
		--docformat google --output-directory out/reference jaxbayes jaxbayes.nn jaxcpc \
		jaxbayes.nn.metrics jaxbayes.models.bpmf jaxbayes.models.lda jaxbayes.models.mmsb
