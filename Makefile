PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
KATEX := build/node_modules/katex

.PHONY: demo test test-slow lint docs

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

docs: $(INSTALLED) $(KATEX)
	$(BIN)/mkdocs build

$(KATEX):
	npm install --prefix build --no-save --no-audit --no-fund --ignore-scripts katex@0.19.4

$(INSTALLED): requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@
