PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
DEMO := zoo:two-tower-lstm

.PHONY: demo test test-install lint

demo: .venv/.installed .venv/.kernels
	mkdir -p runs
	$(BIN)/placement place $(DEMO) --method hsdag -o runs/plan.json
	$(BIN)/placement run $(DEMO) runs/plan.json
	$(BIN)/placement report $(DEMO) runs/plan.json -o runs/report.html

test: .venv/.installed-extras .venv/.kernels
	$(BIN)/python -m pytest -n 2 --dist loadfile

test-install: .venv/.installed-extras
	$(BIN)/python -m pytest tests/check_install.py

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
	$(PIP) --editable '.[jax,onnxruntime,ray,tensorboard,dev]'
	touch $@

# Numba's cache misses a change to a function that a kernel in another file calls.
.venv/.kernels: $(shell grep -rlE 'kernel|NamedTuple' --include='*.py' graphs envs placement) | $(BIN)/python
	find graphs envs placement -name '*.nb[ic]' -delete
	touch $@
