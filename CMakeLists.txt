cmake_minimum_required(VERSION 3.18)
project(headway LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

set(instruction_sets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND instruction_sets avx2 avx2_vnni avx512 avx512_vnni avx512_bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND instruction_sets neon)
endif()
if(HEADWAY_INSTRUCTION_SETS)  # A test builds only those that it runs.
  set(instruction_sets ${HEADWAY_INSTRUCTION_SETS})
endif()
list(TRANSFORM instruction_sets REPLACE ".+" "native/isa/\\0.cpp")

file(GLOB ops CONFIGURE_DEPENDS native/ops/*.cpp)

# Ops register themselves, so a static library would lose them: nothing refers to their files.
add_library(engine OBJECT
  ${instruction_sets}
  ${ops}
  native/affinity.cpp
  native/attention_plan.cpp
  native/batch.cpp
  native/encoder.cpp
  native/fields.cpp
  native/forward_pass.cpp
  native/gguf_types.cpp
  native/hardware.cpp
  native/isa/dispatch.cpp
  native/memory.cpp
  native/model.cpp
  native/multiplier.cpp
  native/op.cpp
  native/product_plan.cpp
  native/profile.cpp
  native/repack.cpp
  native/runner.cpp
  native/sampler.cpp
  native/shares.cpp
  native/slots.cpp
  native/state.cpp
  native/system.cpp
  native/thread_pool.cpp
  native/weights.cpp)
target_include_directories(engine INTERFACE native PRIVATE native)
target_link_libraries(engine PUBLIC Threads::Threads)
# Contraction would let the compiler round one tile shape differently from another.
target_compile_options(engine PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native native/bindings.cpp native/model_bindings.cpp)
  target_link_libraries(_native PRIVATE engine)
  install(TARGETS _native LIBRARY DESTINATION headway/backends/cpu)
else()
  foreach(program replay threads)
    add_executable(${program} native/tests/${program}.cpp)
    target_link_libraries(${program} PRIVATE engine)
  endforeach()
endif()
