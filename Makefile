PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadgroup

.PHONY: demo test test-slow lint references

demo: .venv/.runtime
	$(BIN)/kdet train --model retinanet

test: .venv/.test
	KERAS_BACKEND=tensorflow $(PYTEST) -m "not slow"

test-slow: .venv/.test
	KERAS_BACKEND=tensorflow $(PYTEST) -m slow
	KERAS_BACKEND=jax $(PYTEST) tests/library -m "not one_backend"

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy kdet
	$(BIN)/lint-imports

.venv/.reference: | .venv/.test  # two installations must not write to it at once

# The heavy implementations that tests compare against: several gigabytes.
references: .venv/.reference .venv/.ultralytics .venv/addons/.installed .venv/web/.installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/.test .venv/.reference: .venv/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@

# Without its dependencies, since its OpenCV would replace the one with selective search.
.venv/.ultralytics: .venv/.reference
	$(BIN)/python -m pip install --quiet --no-deps ultralytics psutil
	touch $@

# TensorFlow Addons needs Keras 2 and Python 3.11, so it has an environment of its own.
.venv/addons/.installed: | $(BIN)/python
	python3.11 -m venv .venv/addons
	.venv/addons/bin/python -m pip install --quiet tensorflow-cpu==2.15.1 tensorflow-addons==0.23.0
	touch $@

# For the test of the example web page.
.venv/web/.installed: | $(BIN)/python
	npm install --silent --ignore-scripts --no-audit --no-fund --prefix .venv/web onnxruntime-web@1
	touch $@
