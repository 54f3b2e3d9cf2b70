PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_FLAGS := --quiet --no-compile
RUNTIME_TESTS ?= tests/litert tests/reports/test_compare.py
# These are slow, and need transformers as well.
MODEL_ZOO_TESTS := tests/pytorch/test_architectures.py tests/pytorch/test_decoder.py
FUSED_TESTS ?= tests/conformance tests/models tests/ops tests/runtime
TORCH ?= torch==2.14.1

# Tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo data test test-slow test-fused test-no-data test-pytorch test-all test-oldest test-extension test-install lint bench studies zoo docs generated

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
	$(BIN)/pytest -q -n auto --dist worksteal -m "not slow"

test-slow: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal -m slow

# The other targets leave the fused loops out, so that no test waits for them to compile.
test-fused: $(VENV)/.test
	DELEGATE_FUSED_LOOPS=always $(BIN)/pytest -q -n auto --dist worksteal $(FUSED_TESTS)

# As in a fresh clone with no network.
test-no-data: $(VENV)/.test
	env -u DELEGATE_REQUIRE_TEST_DATA DELEGATE_TEST_DATA=$(abspath $(VENV))/no-data HF_HUB_OFFLINE=1 \
		$(BIN)/pytest -q -n auto --dist worksteal -m "not slow" $(TESTS)

test-pytorch: $(VENV)-pytorch/.test
	OMP_NUM_THREADS=1 $(VENV)-pytorch/bin/pytest -q -n 2 --dist worksteal tests/pytorch $(addprefix --ignore=,$(MODEL_ZOO_TESTS))

test-all: $(VENV)/.test-torch
	DELEGATE_SEEDS=20 $(BIN)/pytest -q -n auto --dist worksteal
	$(BIN)/pytest -q tests/pytorch/test_*.py

# LiteRT and ONNX Runtime are also oracles, so their floors are only for the code that calls them.
test-oldest: OLDEST = $(VENV)-oldest/bin/pytest -q -n auto --dist worksteal
test-oldest: $(VENV)-oldest/.test
	$(OLDEST) -m "$(MARKS)" $(TESTS)
	PYTHONPATH=$(abspath $(VENV)-oldest)/runtimes $(OLDEST) -m "not slow" $(RUNTIME_TESTS)

# In an environment of its own, since an extension changes what every device takes.
test-extension:
	$(PYTHON) -m venv $(VENV)-extension
	$(VENV)-extension/bin/pip install $(PIP_FLAGS) pytest . examples/extension
	cd examples/extension && $(abspath $(VENV)-extension)/bin/pytest -q -p no:cacheprovider -c /dev/null

test-install: $(BIN)/pip
	tools/test_install.sh $(BIN)/python

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test-torch
	$(BIN)/python -m tests.pytorch.decoder $(VENV)/decoder.onnx
	$(BIN)/python -m benchmarks.speed $(VENV)/decoder.onnx
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.plugin
	$(BIN)/python -m benchmarks.memory

studies: $(VENV)/.bench
	$(BIN)/python -m benchmarks.devices
	$(BIN)/python -m benchmarks.vela
	$(BIN)/python -m benchmarks.xnnpack
	$(BIN)/python -m benchmarks.tflite_micro
	$(BIN)/python -m benchmarks.hexagon
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.fit
	$(BIN)/python -m benchmarks.probe
	$(BIN)/python -m benchmarks.soak

zoo: $(VENV)/.test-torch
	$(BIN)/python -m benchmarks.zoo
	$(BIN)/python -m benchmarks.hexagon_zoo

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

# Stubs refuse any runtime that is older than the protoc that made them.
generated: $(VENV)/.test $(VENV)-oldest/.test
	$(BIN)/python docs/generate_operators.py
	$(BIN)/python -m docs.generate_reference
	$(BIN)/python -m tools.tflite_schema
	$(VENV)-oldest/bin/python -m grpc_tools.protoc -Idelegate/device/wire/generated=protos \
		--python_out=. --pyi_out=. --grpc_python_out=. delegate/device/wire/generated/accelerator.proto

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)-oldest/.test: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	sed -n '/^dependencies/,/^bench/p' $< | sed 's/\[toml]//' | grep -o '[a-z0-9-]*>=[0-9][0-9a-z.]*' | tr '>' = >$(@D)/floors.txt
	grep -vE 'litert|runtime' $(@D)/floors.txt >$(@D)/constraints.txt
	$(@D)/bin/pip install $(PIP_FLAGS) --constraint $(@D)/constraints.txt --editable ".[test]"
	$(@D)/bin/pip install $(PIP_FLAGS) --no-deps --target $(@D)/runtimes $$(grep -E 'litert|runtime' $(@D)/floors.txt)
	touch $@

# In an environment of its own, so that the other tests show that they need no PyTorch.
$(VENV)-pytorch/.test: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install $(PIP_FLAGS) "$(TORCH)" timm --editable ".[test,torch]"
	touch $@

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(PIP_FLAGS) --editable .
	touch $@

$(addprefix $(VENV)/.,test test-torch lint docs bench): $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(PIP_FLAGS) --editable ".[$*]"
	touch $@
