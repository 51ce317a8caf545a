PYTHON ?= python3
# `make demo ARGS="--text book.txt"`, `make test ARGS="-k softmax"`, `make perf ARGS="--threads 1"`
ARGS ?=

.PHONY: demo test lint perf

demo: .venv-demo/installed
	.venv-demo/bin/numtorch run examples/train_gpt.py $(ARGS)

test: .venv/installed
	.venv/bin/pytest -q -n auto $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The two variables, where a machine sets them, keep NumPy's BLAS from choosing its fastest kernel.
perf: .venv/installed
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE .venv/bin/pytest -q perf $(ARGS)

# The demo has an environment of its own, with no PyTorch in it.
.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e ".[dev]"
	touch $@
