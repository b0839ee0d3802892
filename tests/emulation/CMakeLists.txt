# The CUDA kernels, built for the host against the headers in this folder. See device.h.
set(JZCH_MUTANT "" CACHE FILEPATH "A changed copy of one CUDA source, to build jzch_mutant with")

add_library(emulated_device OBJECT EXCLUDE_FROM_ALL device.cc fiber.cc)
target_include_directories(emulated_device PUBLIC .)
target_link_libraries(emulated_device PUBLIC jzch_options)
# The scheduler is most of the running time, and is not what is tested.
target_compile_options(emulated_device PRIVATE -fno-sanitize=undefined)

add_library(emulated_handlers OBJECT EXCLUDE_FROM_ALL handlers.cc)
target_link_libraries(emulated_handlers PRIVATE emulated_device)

# As nvcc does, this includes the runtime first and takes the device's side of csrc/common. Small
# grids make every kernel loop, and short windows overflow what eviction keeps.
function(emulate name source)
  set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE emulated_device)
  target_compile_definitions(${name} PRIVATE __CUDACC__ __CUDA_ARCH__=800 JZCH_EMULATION
                                             JZCH_MAX_BLOCKS=3 JZCH_KEPT_TILES=2)
  target_compile_options(${name} PRIVATE -include cuda_runtime.h -fno-strict-aliasing
                                         -Wno-unknown-pragmas)
endfunction()

function(emulated_library name)
  jzch_library(${name})
  set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
  target_link_libraries(${name} PRIVATE emulated_device emulated_handlers ${ARGN})
endfunction()

foreach(source IN LISTS JZCH_CUDA_SOURCES)
  cmake_path(GET source STEM stem)
  emulate(emulated_${stem} ${PROJECT_SOURCE_DIR}/${source})
  list(APPEND kernels emulated_${stem})
endforeach()
emulated_library(jzch_emulation ${kernels})

if(EXISTS "${JZCH_MUTANT}")
  cmake_path(GET JZCH_MUTANT STEM stem)
  list(REMOVE_ITEM kernels emulated_${stem})
  emulate(emulated_mutation ${JZCH_MUTANT})
  emulated_library(jzch_mutant emulated_mutation ${kernels})
endif()

emulate(emulated_misuse misuse.cu)
add_executable(misuse EXCLUDE_FROM_ALL)
target_link_libraries(misuse PRIVATE emulated_misuse emulated_device)
