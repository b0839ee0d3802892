# The CUDA kernels, built for the host against the headers in this folder. See device.h.
set(JZCH_MUTANT "" CACHE FILEPATH "A changed copy of one CUDA source, to build the mutants with")

add_library(emulated_device OBJECT EXCLUDE_FROM_ALL device.cc fiber.cc)
target_include_directories(emulated_device PUBLIC .)
target_link_libraries(emulated_device PUBLIC jzch_options Threads::Threads)
# The scheduler is most of the running time, and is not what is tested. Only a file's own options
# come after those of jzch_options.
set_source_files_properties(device.cc fiber.cc PROPERTIES COMPILE_OPTIONS
                                                          -fno-sanitize=undefined,thread)

add_library(emulated_handlers OBJECT EXCLUDE_FROM_ALL handlers.cc)
target_link_libraries(emulated_handlers PRIVATE emulated_device)

add_library(emulated_volatile OBJECT EXCLUDE_FROM_ALL volatile.cc)
target_link_libraries(emulated_volatile PRIVATE jzch_options)

# To TSan a block is one thread, whose fibers would jumble its record of calls, so a report shows
# only inlined callers. See also volatile.cc.
if(JZCH_SANITIZE STREQUAL "thread")
  target_compile_definitions(emulated_device PRIVATE JZCH_BLOCKS_ON_THREADS)
  set(tsan_options --param=tsan-instrument-func-entry-exit=0 --param=tsan-distinguish-volatile=1)
endif()

# As nvcc does, this includes the runtime first and takes the device's side of csrc/common. Small
# grids make every kernel loop, and short windows overflow what eviction keeps.
function(emulate name source)
  set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE emulated_device)
  target_compile_definitions(${name} PRIVATE __CUDACC__ __CUDA_ARCH__=800 JZCH_EMULATION
                                             JZCH_MAX_BLOCKS=3 JZCH_KEPT_TILES=2)
  target_compile_options(${name} PRIVATE -include cuda_runtime.h -fno-strict-aliasing
                                         -Wno-unknown-pragmas ${tsan_options})
endfunction()

function(emulated_library name)
  jzch_library(${name})
  set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
  target_link_libraries(${name} PRIVATE emulated_device emulated_handlers ${ARGN})
endfunction()

function(emulated_program name)
  add_executable(${name} EXCLUDE_FROM_ALL)
  target_link_libraries(${name} PRIVATE emulated_device emulated_volatile ${ARGN})
endfunction()

add_library(races_main OBJECT EXCLUDE_FROM_ALL races.cc)
target_link_libraries(races_main PRIVATE emulated_device)

list(TRANSFORM JZCH_CUDA_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE sources)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM stem)
  emulate(emulated_${stem} ${source})
  list(APPEND kernels emulated_${stem})
endforeach()
emulated_library(jzch_emulation ${kernels})
emulated_program(races races_main scenarios jzch_cpu_kernels ${kernels})

if(EXISTS "${JZCH_MUTANT}")
  cmake_path(GET JZCH_MUTANT STEM stem)
  list(REMOVE_ITEM kernels emulated_${stem})
  emulate(emulated_mutation ${JZCH_MUTANT})
  emulated_library(jzch_mutant emulated_mutation ${kernels})
  emulated_program(races_mutant races_main scenarios jzch_cpu_kernels emulated_mutation ${kernels})
endif()

emulate(emulated_misuse misuse.cu)
emulated_program(misuse emulated_misuse)
