# The CUDA kernels as C++, with this folder's cuda/runtime.h found before the real one.
list(TRANSFORM cuda_sources PREPEND ${PROJECT_SOURCE_DIR}/)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
add_target(cuda_host ${cuda_sources} fibers.cpp)
target_include_directories(cuda_host BEFORE PRIVATE .)
# AddressSanitizer cannot follow a stack from fiber to fiber.
target_compile_options(cuda_host PRIVATE ${host_options}
                                         $<$<BOOL:${RLFUSE_SANITIZE}>:--param=asan-stack=0>)
