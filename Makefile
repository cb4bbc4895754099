PYTHON ?= python3
CONFIG := configs/smollm2-135m.yaml
# More workers than a small machine has cores, since many tests wait for servers.
IN_PARALLEL := --numprocesses 3 --dist worksteal
# Every step is a new process, which would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: setup demo test test-all test-real lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev,qnn,openvino,dask,lm-eval]'
	@# pip would compile on one core. Some packages ship files that are not valid Python.
	.venv/bin/python -W ignore -m compileall -qq -j 0 .venv/lib 2>/dev/null || true
	touch $@

demo: setup
	.venv/bin/pteline run $(CONFIG) --target cpu --set targets.cpu.effort=draft
	.venv/bin/pteline generate "$${PTELINE_WORKSPACE:-.pteline}/releases/smollm2-135m/cpu" \
		--prompt "Explain in two sentences why the sky is blue." --max-new-tokens 80
	@echo "That was a draft. For the more accurate default: .venv/bin/pteline run $(CONFIG) --target cpu"

test: setup
	.venv/bin/pytest $(IN_PARALLEL)

test-all: setup
	.venv/bin/pytest $(IN_PARALLEL) -m "not real"

test-real: setup
	.venv/bin/pytest -m real

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo
