# Each target sets up what it needs in .venv.

PYTHON ?= python3
BIN := .venv/bin
SOURCE := api backends base cli compiler engine frontends instruments ir llm runtime
OLD_TRITON := .venv/triton-3.6
ARM_TOOLS := $(BIN)/python -m tests.arm.tools
ARM_QUICK := tests/arm/test_running.py tests/backends/test_micro_kernels.py::test_products_of_bytes_are_exact
on_arm = $(BIN)/pytest -n auto --dist worksteal --arm $(1) $(2)

.PHONY: demo test test-arm test-lowest test-old-triton conformance lint bench format clean

demo: .venv/has-core .venv/linked
	$(BIN)/graphkiln demo

test: lint $(OLD_TRITON)
	$(BIN)/pytest -n auto --dist worksteal
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(BIN)/pytest -n auto tests/gpu/test_ptx.py tests/gpu/test_executor.py -m 'not models'
	if $(ARM_TOOLS); then $(call on_arm,neoverse-n1,$(ARM_QUICK)); else echo "The Arm tests were skipped."; fi

# The kernels on emulated Arm cores: one with sdot, and then briefly one with SVE and smmla, and one with neither. See docs/arm.md.
test-arm: .venv/has-test .venv/linked
	$(ARM_TOOLS)
	$(call on_arm,neoverse-n1,tests/arm tests/backends)
	$(call on_arm,neoverse-v2,$(ARM_QUICK))
	$(call on_arm,neoverse-v2,tests/backends/test_products.py tests/backends/test_matrix_units.py -k SMMLA)
	$(call on_arm,cortex-a72,$(ARM_QUICK))

# The wheel alone, with each dependency at its lower end. `test` does the same with the newest.
test-lowest: .venv/has-test .venv/linked
	LOWEST_VERSIONS=1 $(BIN)/pytest tests/test_install.py

# Every test of the GPU path on the oldest Triton that we support. `test` has time only for a part.
test-old-triton: .venv/has-test .venv/linked $(OLD_TRITON)
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(BIN)/pytest -n auto -k 'cuda or gpu'

# All of ONNX's node cases, on compiled kernels. `test` runs a sample.
conformance: .venv/has-test .venv/linked
	$(BIN)/python -m tests.conformance $(ARGS)

lint: .venv/has-test .venv/linked
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p graphkiln

bench: .venv/has-bench .venv/linked
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry 2>/dev/null
	$(BIN)/python -m benchmarks $(ARGS)

format: .venv/has-test
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

clean:
	rm -rf .venv build *.egg-info

INSTALL := $(BIN)/pip install --quiet --config-settings editable_mode=strict

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.$(if $(filter-out core,$*),[$*])'
	touch $@ .venv/linked

$(OLD_TRITON): | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0

# A strict editable install links each file, so it is repeated when a folder gains or loses one.
.venv/linked: $(shell find $(SOURCE) -type d -not -name __pycache__) | $(BIN)/pip
	$(INSTALL) --no-deps --editable .
	touch $@
