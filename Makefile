# Each target sets up all that it needs, in .venv and build/.
#
#   make demo [ARGS="..."]   train a small language model in FP8 and in BF16
#   make test [ARGS="..."]   run the C++ suite, then the Python suite with these arguments
#   make test-wheel          build a wheel offline, install it apart from the checkout and run its doctor
#   make test-gpu [ARGS=...] run all that needs a GPU: the suites, compute-sanitizer and the benchmarks; write a report
#   make docs                build the manual into build/site; any warning fails it
#   make lint                run clang-format, clang-tidy, ruff, mypy and import-linter
#   make format              apply clang-format and ruff
#   make sanitize            run the C++ suite under ASan and UBSan
#
# CUDA=OFF leaves out the CUDA back end, as is the default on macOS. ARCHITECTURES lists the GPUs to compile for: by
# default those of this machine, or else 90a. RACECHECK=ON builds the slower kernels that compute-sanitizer's racecheck
# can follow.

PYTHON ?= python3
CUDA ?= $(if $(filter Darwin,$(shell uname)),OFF,ON)
LOCAL_GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
  grep -E '^[0-9]+\.[0-9]$$' | tr -d . | sed 's/^90$$/90a/' | sort -u | paste -sd, -)
ARCHITECTURES ?= $(or $(LOCAL_GPUS),90a)
RACECHECK ?= OFF
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
BUILD := build/main
export PATH := $(BIN):$(PATH)
# Threads that spin while they wait slow down a busy machine.
export OMP_WAIT_POLICY ?= passive

ifneq ($(shell command -v uv),)
  CREATE := uv venv --quiet --allow-existing --python $(PYTHON)
  INSTALL := uv pip install --python "$(BIN)/python"
else
  CREATE := $(PYTHON) -m venv
  INSTALL := "$(BIN)/python" -m pip install --disable-pip-version-check
endif

BUILD_OFFLINE := PYTHONPATH="$(VENV)/toolkit" $(INSTALL) --no-index --no-build-isolation --no-deps \
  --config-settings build-dir=$(BUILD) --config-settings cmake.define.OCTAVO_CUDA=$(CUDA) \
  --config-settings cmake.define.OCTAVO_CUDA_ARCHITECTURES=$(ARCHITECTURES) \
  --config-settings cmake.define.OCTAVO_RACECHECK=$(RACECHECK) --config-settings cmake.define.OCTAVO_LINE_INFO=ON

SOURCES := $(shell find include src -type f)
NATIVE := $(filter %.c %.cpp %.h %.hpp %.cu %.cuh,$(SOURCES) $(wildcard tests/cpp/* tests/fuzz/* tests/limits/* examples/c/* examples/cpp/* examples/cuda/*))
INSTALLED := .venv/installed-cuda-$(CUDA)-$(ARCHITECTURES)-racecheck-$(RACECHECK)

.PHONY: demo test test-cpp test-python test-wheel test-gpu docs lint format sanitize install configure-tests googletest clean
.NOTPARALLEL:
.PRECIOUS: .venv/requires-%

demo: .venv/requires-demo install
	"$(BIN)/python" examples/train_lm.py $(ARGS)

test: test-cpp test-python

# Without a framework in the process, cuBLASLt and cuDNN are found on the loader's path.
test-cpp: configure-tests
	"$(BIN)/cmake" --build $(BUILD) --parallel $(JOBS)
	LD_LIBRARY_PATH="$$(printf '%s:' "$(VENV)"/lib/python*/site-packages/nvidia/*/lib)$${LD_LIBRARY_PATH:-/usr/local/cuda/lib64}" \
	  "$(BIN)/ctest" --test-dir $(BUILD) --verbose --no-tests=error

test-python: .venv/requires-test install
	"$(BIN)/python" -m pytest $(ARGS)

# -S keeps the editable install out of sight.
test-wheel: .venv/requires-test install
	rm -rf build/wheel
	$(BUILD_OFFLINE) --force-reinstall --target build/wheel .
	PYTHONPATH="build/wheel:$$(echo "$(VENV)"/lib/python*/site-packages)" "$(BIN)/python" -S -m octavo doctor

test-gpu: .venv/requires-test .venv/requires-test-gpu install
	"$(BIN)/python" tools/gpu_report.py $(ARGS)

# The reference is made from the installed package: its docstrings, and the schemas that its core reports.
docs: .venv/requires-docs install
	"$(BIN)/python" tools/c_reference.py
	"$(BIN)/python" -m mkdocs build

# For files that this build leaves out, clang-tidy borrows the flags of their neighbours.
lint: .venv/requires-lint .venv/requires-docs configure-tests
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/mypy" examples/finetune.py
	PYTHONPATH=python:compat "$(BIN)/lint-imports" --no-cache
	@echo clang-format; "$(BIN)/clang-format" --dry-run --Werror $(NATIVE)
	{ grep -o '"file": ".*\.cpp"' $(BUILD)/compile_commands.json | cut -d' ' -f2-; \
	  printf '"%s"\n' "$(CURDIR)"/tests/fuzz/*.cpp "$(CURDIR)"/examples/cpp/*.cpp; } | sort -u | \
	  xargs -n 1 -P $(JOBS) "$(BIN)/clang-tidy" --quiet -p $(BUILD)

format: .venv/requires-lint
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format
	@echo clang-format; "$(BIN)/clang-format" -i $(NATIVE)

sanitize: .venv/requires-build googletest
	"$(BIN)/cmake" -S . -B build/sanitize -G Ninja -DPython_EXECUTABLE="$(BIN)/python" \
	  -DOCTAVO_SANITIZE=ON -DOCTAVO_CUDA=OFF -DOCTAVO_PYTHON=OFF -DOCTAVO_TESTS=ON
	"$(BIN)/cmake" --build build/sanitize --parallel $(JOBS)
	"$(BIN)/ctest" --test-dir build/sanitize --verbose --no-tests=error

clean:
	rm -rf build .venv

install: $(INSTALLED)

# The package and the C++ tests share one build folder, so the core is compiled once.
$(INSTALLED): .venv/requires-build $(if $(filter OFF,$(CUDA)),,.venv/toolkit-ready) CMakeLists.txt \
  $(wildcard cmake/*.*) $(SOURCES) $(shell find python -name '*.py')
	rm -f .venv/installed-*
	$(BUILD_OFFLINE) --force-reinstall --editable .
	touch $@

# The parts of CUDA that the machine lacks, apart from the wheels that PyTorch pins.
.venv/toolkit-ready: cmake/octavo_build.py .venv/requires-build
	"$(BIN)/python" $< > $@.txt
	rm -rf .venv/toolkit
	[ ! -s $@.txt ] || $(INSTALL) --no-deps --target .venv/toolkit --requirement $@.txt
	touch $@

configure-tests: .venv/requires-test googletest install
	"$(BIN)/cmake" -S . -B $(BUILD) -DOCTAVO_TESTS=ON

# Where this cannot install it, CMake says which package to install.
googletest:
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && \
	  ! { command -v pkg-config && echo '#include <gtest/gtest.h>' | $(CXX) -E -x c++ -; } >/dev/null 2>&1; then \
	  apt-get update && apt-get install --yes --no-install-recommends libgtest-dev pkg-config; \
	fi

.venv/created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Octavo needs Python 3.11 or later: set PYTHON.")'
	$(CREATE) .venv
	touch $@

# Installs one of pyproject.toml's extras, or its build requirements.
.venv/requires-%: pyproject.toml .venv/created
	@"$(BIN)/python" -c 'import tomllib; p = tomllib.load(open("$<", "rb")); \
	  build = [*p["build-system"]["requires"], "cmake>=3.26", "ninja"]; \
	  print(*{"build": build, **p["project"]["optional-dependencies"]}["$*"], sep="\n")' > $@.txt
	$(INSTALL) --requirement $@.txt
	touch $@
