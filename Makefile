PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-gpu

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmark,demo,heic,onnx,video,dev]'
	touch $@

demo: setup
	$(BIN)/continual-prompts demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

test-gpu: setup
	$(BIN)/pytest -q -m gpu
