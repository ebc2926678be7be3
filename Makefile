MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
PYTHON ?= python3
BIN := .venv/bin
PROTO_OUT ?= proto
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(shell find shard_server/csrc -type f)
GPU_TESTS := $(foreach t,kernels engine,gpu-test-$(t).fp16 gpu-test-$(t).bf16)
CPP := $(filter %.h %.cpp,$(SOURCES)) $(wildcard tests/kernels/*.cpp)

# Modules are compiled when first imported: compiling them all would add minutes to the install.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test gpu-check install lint format proto pins clean

serve: install
	exec $(BIN)/shardline serve --model-id $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest -n2 --dist loadfile $(ARGS)

# Installs nothing: it uses $(PYTHON)'s own torch, Triton, transformers and pytest.
gpu-check: export PYTHONPATH := proto:shard_server
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'error: torch sees no GPU')"
	$(MAKE) -k -j4 -O $(GPU_TESTS); status=$$?; $(PYTHON) benchmarks/gpu.py && exit $$status

# Side by side, as most of their time is Triton compiling on one core.
gpu-test-%:
	$(PYTHON) -m pytest -q --confcutdir tests/cuda tests/cuda/test_$(basename $*).py \
		-k '$(if $(filter .fp16,$(suffix $*)),not) bfloat16'

install: .venv/installed

.venv/installed: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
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
	@# The internal messages use nothing new, and gpu-check must run on whatever protobuf is there.
	$(BIN)/python -c "import re, pathlib; p = pathlib.Path('$(PROTO_OUT)/shardline_proto/shard_pb2.py'); \
		p.write_text(re.sub(r'.*import runtime_version.*\n|_runtime_version\.Validate[^)]*\)\n', '', p.read_text()))"

# Keeps the pins that still fit. ARGS=--upgrade, or "--upgrade-package NAME", moves them.
pins:
	$(BIN)/python scripts/pins.py $(ARGS)

clean:
	rm -rf .venv .tools build dist
