PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
DOWNLOAD = $(PYTHON) -m pip download --only-binary :all: --dest wheels $(PIP_FLAGS)

.PHONY: demo test test-quick lint gpu-check wheels install

demo: install
	$(BIN)/saecli demo

test: install
	$(BIN)/pytest -n 2 --dist loadfile

test-quick: install
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check

# What gpu_check needs on an offline machine that has torch, numpy and onnxruntime. For another
# Python, give PIP_FLAGS="--python-version 3.12". There, `pip install --no-deps wheels/*.whl`.
wheels:
	rm -rf wheels
	$(DOWNLOAD) onnxscript pydantic pillow platformdirs lazy-loader pyyaml tomlkit safetensors ftfy regex
	$(DOWNLOAD) --no-deps timm open_clip_torch
	rm -f wheels/numpy-* wheels/sympy-* wheels/mpmath-*
	test $$(cat wheels/*.whl | wc -c) -lt $$((30 * 1024 * 1024))

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
