PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := $(VENV)/bin

.PHONY: install serve test soak fuzz lint gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Triolet needs Python 3.11 or newer: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

serve: install
	$(BIN)/triolet serve $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest --numprocesses=2 --dist=worksteal $(ARGS)

soak: install
	TRIOLET_SOAK_REQUESTS=100000 TRIOLET_NEIGHBOUR_SECONDS=10 \
		$(BIN)/pytest --capture=no --timeout=0 $(ARGS) tests/soak \
		tests/server/transport/test_host.py::test_h2load_on_one_connection

fuzz: install
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

# Creates no environment: a borrowed GPU machine may be offline.
gpu-check:
	$(PYTHON) -u -m tests.gpu_check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
