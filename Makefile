PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/with-nvcc
	$(BIN)/cutlass-gen build profiler/workloads/bert_base.toml -o out

# A few processes keep the compilers busy; many more would only crowd the GPU.
test: .venv/with-nvcc,ray,test,lint
	$(BIN)/pytest -q -n auto --maxprocesses 6 --dist loadfile

lint: .venv/with-nvcc,ray,test,lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The name lists the extras, so that the demo does not wait for PyTorch and Ray.
.venv/with-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
