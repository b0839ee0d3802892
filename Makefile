# Every target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

# Compiling for CUDA takes minutes, so it is done only where there is a GPU to use it.
NVCC_MAJOR := $(shell nvcc --version 2>/dev/null | sed -n 's/.*release \([0-9]*\).*/\1/p')
CUDA_MAJOR := $(shell nvidia-smi -L >/dev/null 2>&1 && echo $(NVCC_MAJOR))
export JZCH_CUDA ?= $(if $(CUDA_MAJOR),ON,OFF)
# Both at once, so that CUDA's plugin is of the jax that NNX needs.
WITH_GPU := nnx,cuda$(CUDA_MAJOR)
EXTRAS := $(if $(and $(CUDA_MAJOR),$(filter ON,$(JZCH_CUDA))),$(WITH_GPU),nnx)

NATIVE := $(shell find csrc tests benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
SOURCES := pyproject.toml CMakeLists.txt cmake/cuda.cmake cmake/native.cmake $(filter csrc/%,$(NATIVE))
CMAKE = PATH="$(BIN):$$PATH" cmake
CONFIGURE = $(CMAKE) -S . -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python \
  -DJZCH_WERROR=ON -DJZCH_CUDA=OFF
# Compiling every module would take longer than installing it, so Python does it for those in use.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = pip install -q --no-compile
PYTEST_FLAGS ?= -q -n 2 --dist worksteal
# The newest jax needs Python 3.12 or later: make test-newest NEWEST=python3.13
NEWEST ?= $(PYTHON)
# Empty where the CUDA kernels cannot be emulated.
EMULATES := $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m))

.PHONY: example test test-all test-jax test-torch tools newest test-newest test-latest test-install
.PHONY: stress arm sanitize emulate cuda cuda-all lint docs benchmark gpu-check wheel clean

example: $(VENV)/.examples
	$(BIN)/python examples/movielens.py $(ARGS)

# The quick suite touches every feature, and leaves the costly cases to test-all.
test: $(VENV)/.examples $(VENV)/.test
	$(BIN)/pytest $(PYTEST_FLAGS) -m "not slow" $(ARGS)

test-all: $(VENV)/.examples $(VENV)/.test
	$(BIN)/pytest $(PYTEST_FLAGS) $(ARGS)

test-jax: $(VENV)/.examples $(VENV)/.test
	JZCH_BACKEND=jax $(BIN)/pytest $(PYTEST_FLAGS) $(ARGS)

# The import of torch's tensors and TorchRec's folders, and a DataLoader in Keras. A skip fails it.
TORCH := $(abspath $(VENV))/torch
test-torch: $(VENV)/.test $(VENV)/.torch
	PYTHONPATH=$(TORCH) $(BIN)/pytest -q -p deviceless.no_skips -k torch \
	  tests/interop/test_torchrec_tensors.py tests/keras_models/test_keras_batches.py $(ARGS)

tools: $(VENV)/.examples $(VENV)/.test $(VENV)/.dev $(VENV)/.docs

docs: $(VENV)/.docs
	$(BIN)/sphinx-build -q -W --keep-going -E -d build/doctrees docs build/docs
	@echo "The manual is in build/docs/index.html"

benchmark: $(VENV)/.examples $(VENV)/.test
	$(BIN)/python benchmarks/run.py $(ARGS)

# Uses the jax that $(PYTHON) has, with no network and no virtual environment. See ARGS=--help.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(ARGS)

wheel: $(BIN)/python
	rm -rf dist
	JZCH_NATIVE=ON $(BIN)/pip wheel -q --no-deps -w dist .

# The wheel on the newest jax that NNX supports, and the very newest in a folder beside it.
newest: wheel
	$(NEWEST) -m venv .venv-newest
	.venv-newest/bin/$(INSTALL) --upgrade --upgrade-strategy eager "$$(ls dist/*.whl)[test,examples]"
	.venv-newest/bin/$(INSTALL) --force-reinstall --no-deps dist/*.whl
	rm -rf .venv-newest/latest
	.venv-newest/bin/$(INSTALL) --no-deps --target .venv-newest/latest jax jaxlib

test-newest: newest
	cd dist && ../.venv-newest/bin/pytest ../tests $(PYTEST_FLAGS) $(ARGS)  # Away from the sources.

WITHOUT_NNX := flax_modules/test_without_nnx.py in_place/test_in_place.py grad/test_gradients.py \
  dependencies/test_assumptions.py

test-latest: newest
	cd dist && PYTHONPATH=$(abspath .venv-newest/latest) ../.venv-newest/bin/pytest $(PYTEST_FLAGS) \
	  $(addprefix ../tests/,$(WITHOUT_NNX)) $(ARGS)

# Installs the wheel and the last commit's git URL afresh, and runs the README. ARGS=wheel picks one.
test-install: wheel
	$(BIN)/python scripts/check_install.py --oldest $(PYTHON) --newest $(NEWEST) $(ARGS)

# The stress test fails unless its results have the same bits as on x86-64.
stress: $(VENV)/.dev
	$(CONFIGURE) -B build/stress
	$(CMAKE) --build build/stress --target stress
	build/stress/stress

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
arm: $(VENV)/.dev
	$(CONFIGURE) -B build/arm --toolchain cmake/aarch64.cmake
	$(CMAKE) --build build/arm --target jzch_cpu jzch_host stress
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/stress

# The stress test runs under all three sanitizers, and the behaviour tests under ASan and UBSan.
sanitize: tools
	$(if $(filter Linux,$(shell uname -s)),,$(error make sanitize needs Linux. make stress runs anywhere))
	$(CONFIGURE) -B build/tsan -DJZCH_SANITIZE=thread -DCMAKE_BUILD_TYPE=Sanitize
	$(CMAKE) --build build/tsan --target stress
	setarch -R build/tsan/stress
	$(CONFIGURE) -B build/asan -DJZCH_SANITIZE=address,undefined -DCMAKE_BUILD_TYPE=Sanitize
	$(CMAKE) --build build/asan --target stress jzch_cpu jzch_host
	build/asan/stress
	$(UNDER_ASAN) JZCH_CPU_LIBRARY=$(abspath build/asan/libjzch_cpu.so) \
	  JZCH_HOST_LIBRARY=$(abspath build/asan/libjzch_host.so) \
	  $(BIN)/pytest $(PYTEST_FLAGS) -m "kernels or host_index" --ignore tests/backend/test_backends.py

# Runs the CUDA kernels on the host under all three sanitizers, then shows that faults are caught.
emulate: export JAX_PLATFORMS = cpu
emulate: tools
	$(if $(EMULATES),,$(error make emulate needs x86-64 Linux))
	$(CONFIGURE) -B build/emulate -DJZCH_SANITIZE=address,undefined -DCMAKE_BUILD_TYPE=Sanitize
	$(CMAKE) --build build/emulate --target jzch_emulation misuse
	$(UNDER_ASAN) JZCH_CPU_LIBRARY=$(abspath build/emulate/tests/emulation/libjzch_emulation.so) \
	  $(BIN)/pytest $(PYTEST_FLAGS) --dist loadfile --capture=sys -m kernels $(ARGS)
	$(CONFIGURE) -B build/races -DJZCH_SANITIZE=thread -DCMAKE_BUILD_TYPE=Sanitize
	$(CMAKE) --build build/races --target races
	setarch -R build/races/tests/emulation/races
	PATH="$(BIN):$$PATH" $(BIN)/python tests/emulation/mutate.py build/emulate build/races $(UNDER_ASAN)

# Python is not built with ASan, so its runtime must load first, and Python's leaks are not ours.
UNDER_ASAN = ASAN_OPTIONS=detect_leaks=0 \
  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"

# Compiles for sm_90, and fails on a warning or a register spill. Then it checks training steps
# that are compiled for an H100. It needs no GPU: see docs/gpu-check.md.
cuda: $(VENV)/.test $(VENV)/.dev $(VENV)/.nvidia
	$(CONFIGURE) -B build/cuda -DJZCH_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=90-real \
	  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	$(CMAKE) --build build/cuda --target jzch_cuda launches
	$(BIN)/clang-tidy --quiet -p build/cuda $(filter tests/deviceless/%,$(NATIVE))
	$(WITH_CUDA) $(BIN)/pytest -q tests/ffi/test_platforms.py
	$(WITH_CUDA) $(DEVICELESS) $(BIN)/pytest -q -p deviceless.no_skips -m compiles \
	  tests/backend/test_gpu.py tests/deviceless/check_*.py

# Compiles for every architecture of the default build, and fails on a warning or a register spill.
cuda-all: $(VENV)/.dev
	$(CONFIGURE) -B build/cuda-all -DJZCH_CUDA=ON
	$(CMAKE) --build build/cuda-all --target jzch_cuda

NVIDIA := $(abspath $(VENV))/nvidia
WITH_CUDA := JZCH_CUDA_LIBRARY=$(abspath build/cuda/libjzch_cuda.so)
# A program that comes from the cache leaves no dump to read.
DEVICELESS := JZCH_DEVICELESS=1 JAX_PLATFORMS=cpu JAX_ENABLE_COMPILATION_CACHE=false \
  PYTHONPATH=$(NVIDIA) XLA_FLAGS=--xla_gpu_cuda_data_dir=$(abspath build/cuda/toolkit)

# clang-tidy reads the CUDA sources as the emulation compiles them. `make cuda` has it read
# those that need the toolkit's headers.
UNTIDIED := csrc/cuda/handlers.cc csrc/cuda/probe.cu tests/deviceless/% benchmarks/% \
  $(if $(EMULATES),,csrc/cuda/% tests/emulation/%)
lint: $(VENV)/.test $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run .ci/native scripts/*.sh
	$(BIN)/clang-format --dry-run -Werror $(NATIVE)
	$(CONFIGURE) -B build/lint -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	echo $(filter-out $(UNTIDIED),$(filter %.cc %.cu,$(NATIVE))) | \
	  xargs -n 1 -P 2 $(BIN)/clang-tidy --quiet -p build/lint
	$(BIN)/clang-tidy --quiet benchmarks/contenders/floor.cc -- -std=c++17 -DWIDTH=64

clean:
	rm -rf build dist $(VENV) .venv-newest

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jzch needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.jzch: $(SOURCES) | $(BIN)/python
	$(BIN)/$(INSTALL) -e ".[$(EXTRAS)]"
	@touch $@

# JAX's CUDA plugin, in a folder that only `make cuda` imports from.
$(VENV)/.nvidia: $(wildcard $(VENV)/lib/*/site-packages/jaxlib/version.py) | $(VENV)/.jzch
	$(if $(NVCC_MAJOR),,$(error make cuda needs nvcc on PATH))
	rm -rf $(NVIDIA)
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	  $(BIN)/$(INSTALL) --no-deps --target $(NVIDIA) \
	  jax-cuda$(NVCC_MAJOR)-pjrt==$$version jax-cuda$(NVCC_MAJOR)-plugin==$$version
	@touch $@

# In a folder that only `make test-torch` imports from. tests/data/torchrec was saved by this version.
$(VENV)/.torch: | $(BIN)/python
	rm -rf $(TORCH)
	$(BIN)/$(INSTALL) --target $(TORCH) torch==2.13.0
	@touch $@

# An extra's packages, installed without building the kernels again.
$(VENV)/.examples $(VENV)/.test $(VENV)/.dev $(VENV)/.docs: $(VENV)/.%: pyproject.toml | $(VENV)/.jzch
	$(BIN)/python -c 'import tomllib; extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; print(*extras["$*"], sep="\n")' > $@.txt
	$(BIN)/$(INSTALL) -r $@.txt
	@mv $@.txt $@
