cmake_minimum_required(VERSION 3.24)
project(jzch LANGUAGES NONE)

set(JZCH_NATIVE ON CACHE STRING "Build the kernels: AUTO (where there is a compiler), ON or OFF")
set(JZCH_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (where nvcc is found), ON or OFF")
set(JZCH_SANITIZE "" CACHE STRING "Sanitizers to build with, as given to -fsanitize=")
option(JZCH_WERROR "Treat warnings as errors" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
include(cmake/native.cmake)
if(why_not_native)
  if(JZCH_CUDA AND NOT JZCH_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "JZCH_CUDA=ON needs a C++ compiler, and cannot go with JZCH_NATIVE=OFF.")
  endif()
  message(NOTICE "jzch's kernels are not built (${why_not_native}), so it will use its JAX backend.")
  file(WRITE "${PROJECT_BINARY_DIR}/unbuilt.txt" "${why_not_native}")
  install(FILES "${PROJECT_BINARY_DIR}/unbuilt.txt" DESTINATION jzch/ffi)
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${JZCH_WERROR})

# A library built on old FFI headers loads in newer jaxlibs, but not the reverse, so pyproject.toml
# builds against the oldest one supported.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import jaxlib, pathlib; print(pathlib.Path(jaxlib.__file__).parent / 'include')"
  OUTPUT_VARIABLE XLA_INCLUDE_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(jzch_options INTERFACE)
target_include_directories(jzch_options INTERFACE csrc)
target_include_directories(jzch_options SYSTEM INTERFACE "${XLA_INCLUDE_DIR}")
# Without contraction, every instruction set and backend rounds alike.
target_compile_options(
  jzch_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno>")
if(JZCH_SANITIZE)
  target_compile_options(jzch_options INTERFACE -fsanitize=${JZCH_SANITIZE} -O1 -g1 -DJZCH_NO_FLATTEN
                                                -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_link_options(jzch_options INTERFACE -fsanitize=${JZCH_SANITIZE})
endif()

# The libraries are loaded with ctypes, so one wheel serves every Python. They have one suffix on
# every system, as Python's own extensions do on macOS.
function(jzch_library name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX lib SUFFIX .so)
  target_link_libraries(${name} PRIVATE jzch_options)
endfunction()

add_library(jzch_cpu_kernels OBJECT csrc/cpu/admit.cc csrc/cpu/finder.cc csrc/cpu/frozen.cc
                                    csrc/cpu/group_sums.cc csrc/cpu/groups.cc csrc/cpu/lookup.cc
                                    csrc/cpu/memory.cc csrc/cpu/merge.cc csrc/cpu/moves.cc
                                    csrc/cpu/partition.cc csrc/cpu/pieces.cc csrc/cpu/row_writers.cc
                                    csrc/cpu/search.cc csrc/cpu/simd.cc csrc/cpu/terms.cc
                                    csrc/cpu/workers.cc csrc/cpu/write.cc)
target_link_libraries(jzch_cpu_kernels PUBLIC jzch_options)
# Clang's `flatten` goes one call deep, which would leave the loops below it without AVX. See simd.h.
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang|IntelLLVM" AND NOT JZCH_SANITIZE)
  target_compile_options(jzch_cpu_kernels PRIVATE "SHELL:-mllvm -inline-threshold=100000")
endif()

jzch_library(jzch_cpu csrc/cpu/handlers.cc)
target_link_libraries(jzch_cpu PRIVATE jzch_cpu_kernels)
jzch_library(jzch_host csrc/host/batch.cc csrc/host/fetch.cc csrc/host/inputs.cc
                       csrc/host/records.cc csrc/host/texts.cc)
install(TARGETS jzch_cpu jzch_host LIBRARY DESTINATION jzch/ffi)

set(JZCH_CUDA_SOURCES csrc/cuda/admit.cu csrc/cuda/initialize.cu csrc/cuda/lookup.cu
                      csrc/cuda/merge.cu csrc/cuda/moves.cu csrc/cuda/plan.cu csrc/cuda/runs.cu
                      csrc/cuda/sort.cu csrc/cuda/staging.cu csrc/cuda/summands.cu
                      csrc/cuda/tiles.cu csrc/cuda/write.cu)
set(build_cuda ${JZCH_CUDA})
if(JZCH_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(build_cuda ${CMAKE_CUDA_COMPILER})
endif()
if(build_cuda)
  include(cmake/cuda.cmake)
endif()

if(NOT SKBUILD)
  find_package(Threads REQUIRED)
  add_library(scenarios OBJECT EXCLUDE_FROM_ALL tests/native/collections.cc tests/native/scenarios.cc)
  target_link_libraries(scenarios PRIVATE jzch_options)
  add_executable(stress EXCLUDE_FROM_ALL tests/native/stress.cc)
  target_link_libraries(stress PRIVATE scenarios jzch_cpu_kernels Threads::Threads)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    add_subdirectory(tests/emulation)
  endif()
endif()
