# make serve [MODEL=OneJev1.6:4b] [ARGS="--port 9000"]; make test [SLOW=1]; make lint; make sanitize
# Setup detects the GPU. CMAKE_ARGS and JEV_ENGINE_INDEX override it: see docs/install.md.
PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(wildcard $(addprefix jev_gguf/llama/kernels/,*.cpp *.h build.py))
CPP := $(shell find jev_gguf bench tests -name '*.cpp' -o -name '*.h')

.PHONY: serve test sanitize lint install FORCE

serve: install
	$(BIN)/jev-gguf serve $(MODEL) $(ARGS)

# Tests start hundreds of processes, each of which would compile our modules again without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

# Two tests run at once, so ggml's idle threads must not spin.
test: export OMP_WAIT_POLICY = passive
test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(if $(SLOW),,-m "not slow") $(ARGS)

sanitize: .venv/.dev
	$(BIN)/python jev_gguf/llama/kernels/build.py -Werror
	$(BIN)/python tests/llama/kernels/sanitize.py $(ARGS)

lint: .venv/.dev
	@$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: .venv/.installed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Python 3.14 or later is required: make PYTHON=python3.14")'
	$(PYTHON) -m venv .venv

# Setup recompiles only if CMAKE_ARGS differs from that of the installed llama.cpp build.
.venv/.engine: pyproject.toml $(if $(CMAKE_ARGS),FORCE) | $(BIN)/pip
	@$(BIN)/python -m jev_gguf.install
	@touch $@

.venv/.installed: pyproject.toml $(KERNELS) | .venv/.engine
	@echo "Installing jev-gguf and its Python dependencies, and compiling its CPU kernels."
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
