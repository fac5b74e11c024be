PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-slow lint

demo: $(INSTALLED)
	$(BIN)/python dreamer.py --video

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@
