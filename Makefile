PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint

demo: $(INSTALLED)
	$(BIN)/cutlass-gen build profiler/workloads/bert_base.toml -o out

# A few processes keep the compilers busy; many more would only crowd the GPU.
test: $(INSTALLED)
	$(BIN)/pytest -q -n auto --maxprocesses 6 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[nvcc,ray,test,lint]"
	touch $@
