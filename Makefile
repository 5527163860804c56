PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint backends bench

demo: .venv/product
	$(BIN)/spanseal demo

test: .venv/development
	$(BIN)/pytest -n 2

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench ROWS="latency gate"` measures only some rows.
bench: .venv/development .tools/rivals/installed
	$(BIN)/python benchmarks/run.py .tools/rivals/bin/python $(ROWS)

.tools/rivals/installed: benchmarks/rivals.txt | .venv/development
	$(BIN)/python -m venv --clear --without-pip .tools/rivals
	$(BIN)/uv pip install --quiet --python .tools/rivals/bin/python -r benchmarks/rivals.txt
	touch $@

# The trace backends that some tests start. Without them, those tests are skipped.
backends: .tools/jaeger/bin/jaeger-all-in-one .tools/mlflow/bin/mlflow

.tools/jaeger/bin/jaeger-all-in-one:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/jaeger --channel conda-forge jaeger-all-in-one

.tools/mlflow/bin/mlflow: | .venv/development
	$(BIN)/python -m venv --clear --without-pip .tools/mlflow
	$(BIN)/uv pip install --quiet --python .tools/mlflow/bin/python mlflow==3.18.2

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/development: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@ .venv/product
