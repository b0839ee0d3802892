# The CUDA library's own objects, with the real CUB, linked to a runtime that only records.
add_executable(launches EXCLUDE_FROM_ALL launches.cc runtime.cc $<TARGET_OBJECTS:jzch_cuda>)
add_dependencies(launches jzch_cuda)
set_target_properties(launches PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_include_directories(launches SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(launches PRIVATE jzch_options)
target_link_options(launches PRIVATE $<TARGET_PROPERTY:jzch_cuda,LINK_OPTIONS>)

# XLA needs the toolkit's ptxas and libdevice.
file(CREATE_LINK ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT} ${PROJECT_BINARY_DIR}/toolkit SYMBOLIC)
