PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')
# An editable install lists the modules it has seen, so a new file needs a new install.
FOLDERS := $(shell find python triton_kernels -type d -not -name __pycache__)

export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: install demo test test-slow lint format bench

install: $(VENV)/.rlfuse

$(VENV)/.dependencies: pyproject.toml constraints.txt tests/hosts.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt pip
	$(BIN)/python -m pip install --quiet -c constraints.txt --group build --group dev --group hosts
	$(BIN)/python -m pip install --quiet -c constraints.txt --no-deps -r tests/hosts.txt
	touch $@

$(VENV)/.rlfuse: $(VENV)/.dependencies CMakeLists.txt $(NATIVE) $(FOLDERS)
	$(BIN)/python -m pip install --quiet -c constraints.txt --no-build-isolation \
		-C build-dir=$(VENV)/build -C cmake.define.RLFUSE_TESTING=ON --editable '.[gpu,train]'
	touch $@

demo: install
	$(BIN)/rlfuse train

test: lint
	$(BIN)/pytest

test-slow: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

bench: install
	$(BIN)/pytest benchmarks
