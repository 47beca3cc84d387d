PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/with-nvcc
	$(BIN)/cutlass-gen build profiler/workloads/bert_base.toml -o out

# A few processes keep the compilers busy; many more would only crowd the GPU.
# Tests start hundreds of programs: bytecode spares Python's start, and huge pages spare nvcc's page faults.
test: .venv/with-nvcc,ray,test,lint
	$(BIN)/python -m compileall -q cutlass_gen tests
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest -q -n auto --maxprocesses 6 --dist loadfile

lint: .venv/with-nvcc,ray,test,lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The name lists the extras, so that the demo does not wait for PyTorch and Ray.
# pip would make the bytecode on one core. Like pip, this passes over files that are for another Python.
.venv/with-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true
	touch $@
