PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint generate check-generated test-cluster test-kernel kind bench soak clean

demo: .venv/runtime
	$(BIN)/deviceplugin demo

test: .venv/dev
	$(BIN)/pytest -n 3

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv build dist *.egg-info

.venv/runtime: pyproject.toml requirements/runtime.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements/runtime.txt -e .
	@touch $@

.venv/dev: .venv/runtime requirements/dev.txt
	$(BIN)/pip install -q -r requirements/dev.txt
	@touch $@
