# Each target installs what it needs into .venv. `make PYTHON=/path/to/python TARGET` selects the interpreter.
# The default is the version in .python-version, if it is installed: the tests need onnxruntime, which has no
# build for Python 3.15. The demo runs on any Python from 3.12.
PINNED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED_PYTHON) -c "" 2>/dev/null && echo $(PINNED_PYTHON) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-all lint

demo: $(VENV)/.installed
	$(BIN)/assignkit demo

test: $(VENV)/.development
	$(PYTEST) --skip-slow

test-all: $(VENV)/.development
	$(PYTEST)

lint: $(VENV)/.development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.development: pyproject.toml | $(BIN)/pip
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 15))' || { \
	  echo "The tests need onnxruntime, which has no build for $$($(BIN)/python -V), the interpreter of $(VENV)."; \
	  echo "Install $(PINNED_PYTHON) (for example: uv python install $$(cat .python-version)), delete $(VENV), and run make again."; \
	  exit 1; }
	$(BIN)/pip install --editable ".[test,lint]"
	@# The first import of yapf, which mmengine uses, writes a cache without a lock. Test workers would race on it.
	$(BIN)/python -c "import yapf"
	touch $@ $(VENV)/.installed
