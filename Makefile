# Each target sets up its own environment in $(VENV), with only Python 3.11+ installed beforehand.
PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as PINS="torch==2.11.* triton==3.6.*". Without them, the newest releases are installed.
PINS ?=
# What `make test` passes to pytest, such as TESTS="tests/cli -x".
TESTS ?= tests
# What `make demo` and `make test-wheel` pass to `opweld demo`, such as DEMO="openai-community/gpt2 --tokens 32".
DEMO ?=

BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python $(foreach pin,$(PINS),'$(pin)')

.PHONY: demo test wheel test-wheel lint reference

demo: $(BIN)/uv
	$(INSTALL) --editable '.[hf]'
	$(BIN)/opweld demo $(DEMO)

# The workers already fill the cores, so each keeps to one thread.
test: $(BIN)/uv
	$(INSTALL) --editable '.[test]'
	OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(TESTS)

wheel: $(BIN)/uv
	$(BIN)/uv build --quiet --python $(BIN)/python --clear

# opweld as a user gets it: installed from the wheel, at first without any extra, and run outside the checkout.
test-wheel: wheel
	$(INSTALL) --reinstall-package opweld dist/*.whl
	cd / && $(BIN)/opweld ops >/dev/null
	cd / && $(BIN)/python $(CURDIR)/examples/custom_rewrite.py
	cd / && $(BIN)/opweld bench report $(CURDIR)/docs/results/*.json >/dev/null
	$(INSTALL) "$$(echo dist/*.whl)[hf]"
	cd / && $(BIN)/opweld demo $(DEMO)

lint: $(BIN)/uv
	$(INSTALL) --editable '.[lint]'
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p opweld
	$(BIN)/lint-imports

reference: $(BIN)/uv
	$(INSTALL) --editable .
	$(BIN)/python -m tests.reference

# uv fetches and unpacks torch's gigabytes in parallel, which pip does not.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
