MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
PYTHON ?= python3
BIN := .venv/bin
PROTO_OUT ?= proto
SOURCES := pyproject.toml constraints.txt CMakeLists.txt $(shell find shard_server/csrc -type f)
CPP := $(filter %.h %.cpp,$(SOURCES))

.PHONY: serve test install lint format proto clean

serve: install
	exec $(BIN)/shardline serve --model-id $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

install: .venv/installed

.venv/installed: $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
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

clean:
	rm -rf .venv .tools build dist
