# The CUDA kernels, as a library of their own. The CUDA runtime is linked statically and its symbols
# are hidden, so the library loads without a driver and beside any other copy of the runtime.
if(DEFINED CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
  enable_language(CUDA)
else()
  enable_language(CUDA)
  # The one with no suffix also gets PTX, which the driver compiles for any later device, such as
  # sm_110. sm_100 and sm_120 came with CUDA 12.8.
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
    set(architectures 75-real 80-real 90)
  else()
    set(architectures 75-real 80-real 90-real 100 120-real)
  endif()
  # In the cache, or the next configuration would take nvcc's default there for the user's choice.
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "CUDA architectures" FORCE)
endif()

jzch_library(jzch_cuda csrc/cuda/handlers.cc csrc/cuda/probe.cu ${JZCH_CUDA_SOURCES})
set_target_properties(jzch_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static
                                           CUDA_VISIBILITY_PRESET hidden)
target_include_directories(jzch_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_options(jzch_cuda PRIVATE "LINKER:--exclude-libs,ALL")
target_link_options(jzch_cuda PRIVATE "LINKER:--wrap=__cudaRegisterFunction")  # See initialize.cu.
# These round as the CPU kernels do: no fused multiply-add, and no denormals.
target_compile_options(jzch_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--ftz=true>")
if(JZCH_WERROR)
  target_compile_options(jzch_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
  set(own_kernels ${JZCH_CUDA_SOURCES})
  list(REMOVE_ITEM own_kernels csrc/cuda/sort.cu)
  set_source_files_properties(${own_kernels} PROPERTIES COMPILE_OPTIONS
                                                        -Xptxas=--warn-on-spills,-Werror)
endif()
install(TARGETS jzch_cuda LIBRARY DESTINATION jzch/ffi)

if(NOT SKBUILD)
  add_subdirectory(tests/deviceless)
endif()
