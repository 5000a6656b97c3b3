PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := -m pip install --quiet $(INSTALL_FLAGS)
# Tracing and compiling allocate so much that tcmalloc, where it is installed, saves a tenth.
TCMALLOC := $(firstword $(wildcard /usr/lib/*/libtcmalloc_minimal.so.4))
PYTEST := $(if $(TCMALLOC),LD_PRELOAD=$(TCMALLOC)) $(BIN)/python -m pytest -n 2 --dist loadgroup

.PHONY: demo test test-slow lint references python-references

demo: .venv/.runtime
	$(BIN)/kdet train --model retinanet

test: .venv/.test
	KERAS_BACKEND=tensorflow $(PYTEST) -m "not slow"

test-slow: .venv/.test
	KERAS_BACKEND=tensorflow $(PYTEST) -m slow --durations 20
	KERAS_BACKEND=jax $(PYTEST) tests/library -m "not one_backend" --durations 10

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy kdet
	$(BIN)/lint-imports

.venv/.reference: | .venv/.test  # two installations must not write to it at once

# The heavy implementations that tests compare against: several gigabytes.
references: python-references .venv/web/.installed
python-references: .venv/.reference .venv/.ultralytics .venv/addons/.installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: setup.cfg | $(BIN)/python
	$(BIN)/python $(INSTALL) -e .
	touch $@

.venv/.test .venv/.reference: .venv/.%: setup.cfg | $(BIN)/python
	$(BIN)/python $(INSTALL) -e '.[$*]'
	touch $@

# Without its dependencies, since its OpenCV would replace the one with selective search.
.venv/.ultralytics: .venv/.reference
	$(BIN)/python $(INSTALL) --no-deps ultralytics psutil
	touch $@

# TensorFlow Addons needs Keras 2 and Python 3.11, so it has an environment of its own.
.venv/addons/.installed: | $(BIN)/python
	python3.11 -m venv .venv/addons
	.venv/addons/bin/python $(INSTALL) tensorflow-cpu==2.15.1 tensorflow-addons==0.23.0
	touch $@

# For the test of the example web page.
.venv/web/.installed: | $(BIN)/python
	npm install --silent --ignore-scripts --no-audit --no-fund --prefix .venv/web onnxruntime-web@1
	touch $@
