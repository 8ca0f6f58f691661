cmake_minimum_required(VERSION 3.26)
project(rlfuse LANGUAGES CXX)

option(RLFUSE_TESTING "Also build the kernels that only the tests use, and fail on warnings" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
                                             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
# GCC links libgomp.so.1, which torch has already loaded. On macOS a second runtime would abort.
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()

nanobind_add_module(_native STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS csrc/bindings.cpp
                    csrc/cpu/machine.cpp)
target_include_directories(_native PRIVATE csrc)
install(TARGETS _native LIBRARY DESTINATION rlfuse)

# One source, compiled once per instruction set into a namespace of its own.
function(add_cpu_kernels name lanes)
  set(ops adpo full_kl gae group_advantages logprobs token_loss)
  list(TRANSFORM ops REPLACE ".+" "csrc/cpu/\\0.cpp")
  add_library(${name} OBJECT ${ops} csrc/table.cpp)
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE RLFUSE_TARGET=${name} RLFUSE_LANES=${lanes})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno -Wall -Wextra -Wno-psabi
                                         $<$<BOOL:${RLFUSE_TESTING}>:-Werror> ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  target_link_libraries(_native PRIVATE ${name})
  string(TOUPPER ${name} macro)
  target_compile_definitions(_native PRIVATE RLFUSE_HAS_${macro})
endfunction()

add_cpu_kernels(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx2 8 ${avx2})
  add_cpu_kernels(avx512 16 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(RLFUSE_TESTING)
    add_cpu_kernels(avx2_wide 16 ${avx2})
  endif()
endif()
