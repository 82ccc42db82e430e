PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := $(VENV)/bin
# The oldest Triton that is supported, for tests of what it compiles.
OLDEST_TRITON := $(VENV)/oldest-triton
# Real chat templates for the tests. They come with trl, whose own needs are large.
TEMPLATES := $(VENV)/templates

.PHONY: install serve test soak architectures fuzz schemathesis lint cubins cpu-targets gpu-variants gpu-check

install: $(VENV)/.installed $(TEMPLATES) $(if $(filter Linux,$(shell uname)),$(OLDEST_TRITON))

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Triolet needs Python 3.11 or newer: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(OLDEST_TRITON): | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0

$(TEMPLATES): | $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --target $@ trl==1.20.0

serve: $(VENV)/.installed
	$(BIN)/triolet serve $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest --numprocesses=2 --dist=worksteal $(ARGS)

soak: install
	TRIOLET_SOAK_REQUESTS=100000 TRIOLET_NEIGHBOUR_SECONDS=10 TRIOLET_SCHEDULER_EXAMPLES=2000 \
		$(BIN)/pytest --capture=no --timeout=0 $(ARGS) tests/soak tests/scheduler/test_state_machine.py \
		tests/server/transport/test_host.py::test_h2load_on_one_connection

# Every causal architecture in transformers, as a tiny checkpoint. The tests run a sample.
architectures: install
	$(BIN)/python -m tests.measure.architectures $(ARGS)

fuzz: install
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

# Requests made from /openapi.json, against tiny models. The tests run a few.
schemathesis: install
	TRIOLET_SCHEMATHESIS_EXAMPLES=40 \
		$(BIN)/pytest --capture=no --timeout=0 tests/server/api/test_schemathesis.py

# Every tile of every kernel, for each card and type, under both Tritons. The tests compile a part.
cubins: install
	set -e; for path in "" $(OLDEST_TRITON); do for card in 80 89 90; do \
		for type in bfloat16 float16; do for sweep in wide families; do \
			PYTHONPATH=$$path $(BIN)/python -m tests.kernels.gpu.cubins $$sweep $$card $$type; \
		done; done; done; done

# Every variant of attention with every type of cache, in Triton's interpreter.
gpu-variants: install
	TRIOLET_EVERY_VARIANT=1 $(BIN)/pytest --numprocesses=2 tests/kernels/gpu/test_operations.py

# The CPU kernels as they are written for each kind of processor. The tests check a part.
cpu-targets: install
	set -e; for target in neon avx2 avx512; do \
		$(BIN)/python -m tests.kernels.cpu.foreign $$target all; done

# Creates no environment: a borrowed GPU machine may be offline.
gpu-check:
	$(PYTHON) -u -m tests.gpu_check $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
