PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test lint conformance bench

run: .venv/.installed
	$(BIN)/tileproof run

# The tests start the command many times, and write no bytecode themselves.
test: lint
	$(BIN)/python -m compileall -q harness ops
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: .venv/.installed-dev .venv-npu/.installed .venv-triton/.installed
	$(INSTALL) --editable '.[bench]'
	$(BIN)/pytest tests/test_webnn.py -q -s
	TORCH_NPU_PYTHON=.venv-npu/bin/python TRITON_ASCEND_PYTHON=.venv-triton/bin/python \
		$(BIN)/pytest tests -m conformance -n 2 --dist worksteal -q -rP
	$(BIN)/python benchmarks/verdicts.py
	$(BIN)/python benchmarks/verdicts.py --models --cases 2000 --no-mutants
	$(BIN)/python benchmarks/opinfo.py
	$(BIN)/python benchmarks/kernelbench.py --every 3
	$(BIN)/python benchmarks/cann_bench.py

bench: .venv/.installed-dev
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python benchmarks/speed.py

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable '.[dev,onnx,pypto,triton]'
	touch $@

# torch_npu changes torch as it loads, so it gets an environment of its own. docs/npu.md says which torch it needs.
.venv-npu/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-npu
	$(subst $(BIN),.venv-npu/bin,$(INSTALL)) torch-npu==2.13.0 --editable '.[npu]'
	touch $@

# Triton-Ascend writes over Triton's own files, so it gets an environment of its own too.
.venv-triton/.installed:
	$(PYTHON) -m venv .venv-triton
	.venv-triton/bin/python -m pip install --quiet --disable-pip-version-check triton-ascend==3.6.0.post4
	touch $@
