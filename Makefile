PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo data test test-all test-oldest test-extension test-install lint bench studies docs stubs

demo: $(VENV)/.runtime
ifdef MODEL
	$(BIN)/delegate explain "$$MODEL"
	$(BIN)/delegate run "$$MODEL"
else
	$(BIN)/python examples/classify_shapes.py
endif

data: $(VENV)/.test
	$(BIN)/python -m tests.support.data

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal -m "not thorough"

test-all: $(VENV)/.test
	DELEGATE_SEEDS=20 $(BIN)/pytest -q -n auto --dist worksteal

test-oldest: $(VENV)-oldest/.test
	$(VENV)-oldest/bin/pytest -q -n auto --dist worksteal -m "not thorough" $(TESTS)

# In an environment of its own, since an extension changes what every device takes.
test-extension:
	$(PYTHON) -m venv $(VENV)-extension
	$(VENV)-extension/bin/pip install --quiet pytest . examples/extension
	cd examples/extension && $(abspath $(VENV)-extension)/bin/pytest -q -p no:cacheprovider -c /dev/null

test-install: $(BIN)/pip
	tools/test_install.sh $(BIN)/python

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.plugin
	$(BIN)/python -m benchmarks.memory

studies: $(VENV)/.bench
	$(BIN)/python -m benchmarks.devices
	$(BIN)/python -m benchmarks.vela
	$(BIN)/python -m benchmarks.estimates --vela $(BIN)/vela
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.soak

docs: $(VENV)/.runtime
	$(BIN)/python docs/generate_operators.py

# Stubs refuse any runtime that is older than the protoc that made them.
stubs: $(VENV)/.test $(VENV)-oldest/.test
	$(BIN)/python -m tools.tflite_schema
	$(VENV)-oldest/bin/python -m grpc_tools.protoc -Idelegate/device/wire/generated=protos \
		--python_out=. --pyi_out=. --grpc_python_out=. delegate/device/wire/generated/accelerator.proto

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)-oldest/.test: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	sed -n '/^dependencies/,/^bench/p' $< | sed 's/\[toml]//' | grep -o '[a-z0-9-]*>=[0-9.]*' | tr '>' = >$(@D)/floors.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/floors.txt --editable ".[test]"
	touch $@

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
