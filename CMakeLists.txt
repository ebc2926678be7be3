cmake_minimum_required(VERSION 3.18)
project(shardline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(CSRC shard_server/csrc)
nanobind_add_module(_kernels NOMINSIZE ${CSRC}/bindings.cpp ${CSRC}/dispatch.cpp
                    ${CSRC}/matrix_bindings.cpp ${CSRC}/shared_group.cpp ${CSRC}/thread_pool.cpp
                    ${CSRC}/work.cpp)
target_link_libraries(_kernels PRIVATE Threads::Threads)

# Compiles the kernels for one instruction set. Call it for the oldest set first: if several sets
# instantiate the same standard library function, the linker keeps the first copy for all of them.
# FMA contraction is off, because the compiler would round the same sum differently in different
# tile shapes, and a row's result would then depend on the batch.
function(add_kernels isa)
  string(TOUPPER ${isa} upper)
  add_library(${isa} OBJECT ${CSRC}/kernels/table.cpp)
  target_compile_definitions(${isa} PRIVATE ISA_${upper} ISA_NAME="${isa}" TABLE=kernels_${isa})
  target_compile_options(${isa} PRIVATE -O3 -ffp-contract=off -fno-math-errno -fvisibility=hidden
                                        -Wall -Wno-psabi ${ARGN})
  target_link_libraries(_kernels PRIVATE ${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c -mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store)
  add_kernels(avx2 ${AVX2})
  # For tests on a processor without AVX-512: the same source, over SIMDe's intrinsics.
  set(SIMDE_INCLUDE "" CACHE STRING "Folder with SIMDe 0.8's headers")
  if(SIMDE_INCLUDE)
    add_kernels(avx512_emulated ${AVX2} -O1 -isystem ${SIMDE_INCLUDE})
    target_compile_definitions(_kernels PRIVATE SHARDLINE_HAS_EMULATION)
  endif()
  add_kernels(avx512 ${AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512vnni
              -Wno-maybe-uninitialized -Wno-uninitialized)  # GCC 12 warns inside its intrinsics
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _kernels LIBRARY DESTINATION shardline_shard/ops/cpu)
