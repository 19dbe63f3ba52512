PYTHON ?= python3
BIN := .venv/bin
# Files go out in their own order. Otherwise those with few tests go last, and some of them are the slowest.
PYTEST := pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Setup compiles nothing, since most installed modules are never imported. Python must then keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo docs lint pytest test test-browser test-gpu test-oldest test-newest

setup: .venv/.installed

# The pip that comes with Python 3.11 takes twice as long over these packages.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --upgrade pip
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt \
		--editable '.[benchmark,demo,docs,heic,onnx,video,dev]'
	touch $@

demo: setup
	$(BIN)/continual-prompts demo

docs: setup
	$(BIN)/mkdocs build --strict

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: setup
	$(BIN)/$(PYTEST)

test: setup
	$(MAKE) --no-print-directory --jobs 2 --keep-going pytest lint docs

test-browser: setup
	$(BIN)/pip install --quiet playwright
	$(BIN)/pytest -q -m browser

test-gpu: setup
	$(BIN)/pytest -q -m gpu

test-oldest: VERSIONS := --python 3.11 --resolution lowest-direct
test-newest: VERSIONS := --python 3.14 --upgrade
test-oldest test-newest:
	uv venv --allow-existing $(wordlist 1,2,$(VERSIONS)) .venv-$@
	VIRTUAL_ENV=.venv-$@ uv pip install $(VERSIONS) --all-extras --requirements pyproject.toml --editable .
	.venv-$@/bin/$(PYTEST)
