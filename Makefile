PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo docs test test-gpu

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmark,demo,docs,heic,onnx,video,dev]'
	touch $@

demo: setup
	$(BIN)/continual-prompts demo

docs: setup
	$(BIN)/mkdocs build --strict

test: setup docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

test-gpu: setup
	$(BIN)/pytest -q -m gpu
