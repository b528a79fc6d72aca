PYTHON ?= python3
USER_PYTHON ?= $(PYTHON)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
DEMO := zoo:two-tower-lstm

.PHONY: demo test test-install test-wheels test-lowest lint

demo: .venv/.installed
	mkdir -p runs
	$(BIN)/placement place $(DEMO) --method structure-aware -o runs/plan.json
	$(BIN)/placement run $(DEMO) runs/plan.json
	$(BIN)/placement report $(DEMO) runs/plan.json -o runs/report.html

test: .venv/.installed-extras
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-install: .venv/.installed-extras
	PLACEMENT_USER_PYTHON='$(USER_PYTHON)' $(BIN)/python -m pytest tests/check_install.py

test-wheels: .venv/.installed
	$(PIP) uv
	$(BIN)/python tests/check_dependencies.py wheels

test-lowest: | $(BIN)/python
	$(BIN)/python tests/check_dependencies.py lowest

lint: .venv/.installed-extras
	$(BIN)/ruff check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: setup.cfg constraints.txt | $(BIN)/python
	$(PIP) --requirement constraints.txt
	$(PIP) --editable .
	touch $@

.venv/.installed-extras: .venv/.installed
	$(PIP) --editable '.[jax,ray,tensorboard,dev]'
	touch $@
