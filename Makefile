PYTHON ?= python3
BIN := .venv/bin
# vinotap alone, and vinotap with the development tools.
RUNNABLE := .venv/.runnable
INSTALLED := .venv/.installed
NODE_MODULES := clients/node/node_modules/.package-lock.json
STUBS ?= clients/python
BUF_VERSION := 1.76.0
BUF := .tools/buf-$(BUF_VERSION)/node_modules/.bin/buf
AXE := .tools/axe-core-4.14.1
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder
NEWER_OPENVINO := .tools/openvino-2026.5
CONDA_TOOLS := .tools/grpcurl .tools/valkey-server .tools/llama.cpp
PEERS := .tools/peers
CONFIGURE_LLAMA_CPP = cmake -S $(PEERS)/vendor/llama.cpp -B $(@D) -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON \
	-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF

# Many container images set this. pip compiles nothing here, so each process would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test check quick-tests lint format docs stubs bench peers soak fuzz test-tools setup

# make run ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --http-port 9000"
run: $(RUNNABLE)
	$(BIN)/vinotap serve $(ARGS)

test: $(INSTALLED) test-tools
	$(PYTEST) $(ARGS)

check: $(INSTALLED)
	$(MAKE) -j 2 lint quick-tests

# NO_SERVERS fails any of these tests that starts a server.
quick-tests: $(INSTALLED) test-tools
	NO_SERVERS=1 $(PYTEST) -m 'not slow' $(addprefix --ignore tests/,e2e deploy benchmarks) $(ARGS)

bench: $(INSTALLED) peers
	$(BIN)/python -m tests.benchmarks $(ARGS)

peers: $(PEERS)/native/.built $(PEERS)/avx2/.built .tools/task-peers/.installed

soak: $(INSTALLED)
	$(BIN)/python -m tests.benchmarks.soak $(ARGS)

# The fuzz tests with many more cases, from a new seed. make fuzz FUZZ_SEED=7 repeats a run.
FUZZ_SEED ?= $(shell date +%s)
FUZZ_SCALE ?= 20
fuzz: $(INSTALLED)
	FUZZ_SEED=$(FUZZ_SEED) FUZZ_SCALE=$(FUZZ_SCALE) $(PYTEST) --timeout 0 tests/fuzz $(ARGS)

lint: $(INSTALLED) .tools/buf-$(BUF_VERSION)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BUF) lint protos
	for commit in $$(git rev-list -n 20 HEAD -- protos); do \
		$(BUF) breaking protos --against ".git#ref=$$commit,subdir=protos" || exit 1; done
	rm -rf .tools/stubs && mkdir .tools/stubs && $(MAKE) -s stubs STUBS=.tools/stubs
	diff -r -x __init__.py -x __pycache__ .tools/stubs/vinotap/v1 clients/python/vinotap/v1 \
		|| { echo "The stubs are stale: run 'make stubs'."; exit 1; }

docs: $(INSTALLED)
	$(BIN)/python -m tests.support.settings_page

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

stubs: $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc -I protos \
		--plugin=$(BIN)/protoc-gen-mypy --plugin=$(BIN)/protoc-gen-mypy_grpc \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) protos/vinotap/v1/*.proto

setup: $(INSTALLED) test-tools .tools/buf-$(BUF_VERSION)

# Tests skip without the programs that they need, except under CI.
# Chromium, HAProxy, Prometheus, systemd and espeak-ng come from the system.
test-tools: $(NEWER_OPENVINO) $(if $(shell command -v npm),$(NODE_MODULES) $(AXE)) $(if $(shell command -v micromamba),$(CONDA_TOOLS))

$(INSTALLED): EXTRAS := [dev]
$(RUNNABLE) $(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "vinotap needs Python 3.11 or later: set PYTHON.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile -c constraints.txt -e '.$(EXTRAS)'
	touch $(RUNNABLE) $@

$(NEWER_OPENVINO): | $(INSTALLED)
	$(BIN)/pip install --no-compile --no-deps --target $@ openvino==2026.5.1

# Of llama-cpp-python, this takes the bindings and the sources. The rules below compile the library.
$(PEERS)/.installed: tests/benchmarks/peers/requirements.txt
	rm -rf $(PEERS) && $(PYTHON) -m venv $(PEERS)
	CMAKE_ARGS=-DLLAMA_BUILD=OFF $(PEERS)/bin/pip install --no-compile --no-cache-dir -r $<
	$(PEERS)/bin/pip download --no-deps --no-binary llama-cpp-python -c $< -d $(PEERS) llama-cpp-python
	tar -xf $(PEERS)/llama_cpp_python-*.tar.gz -C $(PEERS) --strip-components 1 --wildcards '*/vendor/llama.cpp'
	touch $@

# The peers of embedding, reranking and speech.
.tools/task-peers/.installed: tests/benchmarks/peers/task-requirements.txt
	rm -rf $(@D) && $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile -r $<
	touch $@

# llama.cpp for this CPU, which takes CMake, a C++ compiler and some minutes.
$(PEERS)/native/.built: $(PEERS)/.installed
	$(CONFIGURE_LLAMA_CPP) -DGGML_NATIVE=ON
	cmake --build $(@D) -j $$(nproc) --target llama
	touch $@

# And for AVX2 alone. Only ggml is compiled for an instruction set, so libllama is the same.
$(PEERS)/avx2/.built: $(PEERS)/native/.built
	$(CONFIGURE_LLAMA_CPP) -DGGML_NATIVE=OFF $(patsubst %,-DGGML_%=ON,SSE42 AVX AVX2 BMI2 FMA F16C)
	cmake --build $(@D) -j $$(nproc) --target ggml
	cp -a $(PEERS)/native/bin/libllama.so* $(@D)/bin
	touch $@

$(NODE_MODULES): clients/node/package-lock.json
	npm ci --prefix clients/node --no-audit --no-fund

$(AXE):
	npm install --prefix $@ --no-audit --no-fund $(subst core-,core@,$(@F))

# Left alone, micromamba may pick a GPU build, with gigabytes of libraries.
.tools/llama.cpp: CONDA_BUILD := =*=cpu*
$(CONDA_TOOLS):
	micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge '$(@F)$(CONDA_BUILD)'

.tools/buf-$(BUF_VERSION):
	npm install --prefix $@ --no-audit --no-fund @bufbuild/buf@$(BUF_VERSION)
