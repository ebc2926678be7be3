MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
STAGES ?=
BIN := .venv/bin
PROTO_OUT ?= proto
GPU_PYTHON := $(or $(PYTHON),python3)
CPP = $(shell find shard_server/csrc tests/kernels -name '*.h' -o -name '*.cpp')

# Modules are compiled when first imported: compiling them all would add minutes to the install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test tools clients gpu-check gpu-wheels install install-serve lint format proto pins clean

serve: install-serve
	exec $(BIN)/shardline serve --model-id $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest -n2 --dist loadfile $(ARGS)

# The programs that some tests run, from conda-forge. ARGS names more packages, for the full tests.
TOOLS = grpcurl docker-compose simde kubernetes-helm nginx $(ARGS)
tools:
	mkdir -p .tools/conda-meta
	for name in $(TOOLS); do ls .tools/conda-meta/$$name-[0-9]*.json >/dev/null 2>&1 || \
		exec micromamba install -q -y -p "$(CURDIR)/.tools" -c conda-forge $(TOOLS); done

# The real clients that some tests run: Python SDKs, Codex and zod.
clients: install
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python .tools/clients
	$(BIN)/uv pip install -q --python .tools/clients/bin/python -r tests/clients/requirements.txt
	mkdir -p .tools/node && cp tests/clients/package.json .tools/node/
	cd .tools/node && npm install --silent --no-audit --no-fund

# Installs nothing: it uses $(GPU_PYTHON)'s own torch and Triton, and the wheels of gpu-wheels.
gpu-check:
	$(GPU_PYTHON) scripts/check_gpu.py $(STAGES) $(ARGS)

gpu-wheels:
	$(GPU_PYTHON) scripts/gpu_wheels.py $(ARGS)

# Both read PYTHON, CXX, TORCH_BUILD and TORCH_CPU_INDEX; see docs/install.md.
install-serve:
	@sh scripts/install.sh

install:
	@sh scripts/install.sh --dev

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy scripts
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	mkdir -p build/proto && $(MAKE) proto PROTO_OUT=build/proto
	for f in build/proto/shardline_proto/*; do cmp $$f $${f#build/} || exit 1; done

format:
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP)

proto:
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I proto \
		--python_out=$(PROTO_OUT) --grpc_python_out=$(PROTO_OUT) \
		--mypy_out=quiet:$(PROTO_OUT) --mypy_grpc_out=quiet:$(PROTO_OUT) \
		proto/shardline_proto/*.proto

# Keeps the pins that still fit. ARGS=--upgrade, or "--upgrade-package NAME", moves them.
pins:
	$(BIN)/python scripts/pins.py $(ARGS)

clean:
	rm -rf .venv .tools build dist
