# `make demo` and `make test` set up everything under .venv/ and build/. They need a C++ compiler and Python 3.10
# or later with its venv module, but neither root nor the CUDA toolkit.

PYTHON ?= python3
# Each worker imports PyTorch, so more of them would cost more memory than they save time.
PYTEST_FLAGS ?= -n auto --maxprocesses 8

VENV := $(CURDIR)/.venv
BUILD := build/dev
PIP := .venv/bin/python -m pip --disable-pip-version-check
# pip's options for building in $(BUILD). The recipe sets `headers`.
IN_BUILD = --no-build-isolation --config-settings build-dir=$(BUILD) --config-settings cmake.define.INGOT_TESTS=OFF \
  --config-settings "cmake.define.Python_INCLUDE_DIR=$$headers"
# The wheel and the linters configure that folder in different ways.
ALONE := flock $(BUILD)
SOURCES := $(shell find CMakeLists.txt cmake emulator include kernels python/CMakeLists.txt python/bindings src)

# With INSTALLED=1, test-gpu and benchmark use the Ingot that $(PYTHON) has, and build and install nothing.
ifdef INSTALLED
RUNNER := $(PYTHON)
else
RUNNER := .venv/bin/python
RUNNER_NEEDS := .venv/with-test
export PATH := $(VENV)/bin:$(PATH)
endif

.PHONY: build demo test test-address test-thread test-wheel test-gpu benchmark fuzz lint clean

build: .venv/with-test

demo: .venv/with-demo
	.venv/bin/python examples/rank_sentences.py

test: test-address test-thread test-wheel .venv/with-test
	.venv/bin/python -m pytest $(PYTEST_FLAGS)

# The C++ tests, under the sanitizers of that preset.
test-address test-thread: test-%: built-%
	ctest --preset $*

# The wheel takes the objects that the editable install has compiled.
test-wheel: .venv/with-test
	rm -rf build/wheel
	headers=$$(cmake/python_headers.sh .venv) && $(ALONE) $(PIP) wheel --quiet --no-deps $(IN_BUILD) --wheel-dir build/wheel .
	.ci/try-wheel .venv/bin/python build/wheel/*.whl

# These two need a GPU. FLAGS go to the script.
test-gpu: $(RUNNER_NEEDS)
	$(RUNNER) .ci/test_gpu.py $(FLAGS)

benchmark: $(RUNNER_NEEDS)
	$(RUNNER) benchmarks/run.py $(FLAGS)

FUZZ_SECONDS ?= 600
fuzz: built-fuzz
	mkdir -p build/fuzz/corpus
	cd build/fuzz && bin/ingot_fuzz_loader -max_total_time=$(FUZZ_SECONDS) -timeout=20 -max_len=65536 \
	  corpus $(CURDIR)/tests/cpp/fuzz/seeds

built-%: .venv/requirements.txt
	cmake --preset $* --log-level=WARNING \
	  -DCMAKE_PREFIX_PATH="$$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
	cmake --build --preset $* --parallel $$(nproc)

lint: .venv/with-test
	$(PIP) install --quiet mypy ruff
	$(ALONE) sh -c 'cmake -S . -B $(BUILD) -DINGOT_TESTS=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON --log-level=WARNING && \
	  .ci/lint $(BUILD)'

clean:
	rm -rf .venv build dist

.venv/bin/pip:
	$(PYTHON) -m venv .venv

# The build's requirements go into .venv too, so that a rebuild compiles only what changed.
.venv/requirements.txt: pyproject.toml | .venv/bin/pip
	$(PIP) install --quiet scikit-build-core
	.venv/bin/python -m scikit_build_core.build requires --mode editable > .venv/requirements.json
	.venv/bin/python -c 'import json, sys; print(*json.load(sys.stdin), sep="\n")' < .venv/requirements.json > $@.new
	$(PIP) install --quiet -r $@.new
	mv $@.new $@

# Ingot with one of its extras. Only that of the tests has PyTorch.
.venv/with-%: .venv/requirements.txt $(SOURCES)
	@echo "Building Ingot and installing what the $* needs; the first time this takes several minutes."
	headers=$$(cmake/python_headers.sh .venv) && $(PIP) install --no-compile $(IN_BUILD) --editable '.[$*]'
	touch $@
