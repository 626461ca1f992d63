# Each target sets up what it needs in .venv.

PYTHON ?= python3
BIN := .venv/bin
SOURCE := api backends compiler frontends ir runtime tools

.PHONY: demo test lint bench format clean

demo: .venv/has-core .venv/linked
	$(BIN)/graphkiln demo

test: lint
	$(BIN)/pytest -n auto $(ARGS)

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

# A strict editable install links each file, so it is repeated when a folder gains or loses one.
.venv/linked: $(shell find $(SOURCE) -type d -not -name __pycache__) | $(BIN)/pip
	$(INSTALL) --no-deps --editable .
	touch $@
