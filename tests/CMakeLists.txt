set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(LOCKSTEP_UNIT_TESTS "" CACHE STRING "The files of tests/unit to build, as a list of names without .cpp; empty or * for all")

find_path(doctest doctest/doctest.h NO_CACHE)
if(NOT doctest)
  message(FATAL_ERROR "lockstep: the tests need doctest. Install it (Debian: doctest-dev; conda-forge: doctest), "
                      "or pass -DLOCKSTEP_BUILD_TESTS=OFF.")
endif()
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
include_directories(SYSTEM ${doctest})

add_library(lockstep_test_main OBJECT unit/main.cpp)
lockstep_use_pch(lockstep_test_main)
target_link_libraries(lockstep_test_main PRIVATE lockstep::compiled)

if(LOCKSTEP_UNIT_TESTS AND NOT LOCKSTEP_UNIT_TESTS STREQUAL "*")
  list(TRANSFORM LOCKSTEP_UNIT_TESTS REPLACE ".+" "unit/\\0.cpp" OUTPUT_VARIABLE unit_tests)
else()
  file(GLOB unit_tests CONFIGURE_DEPENDS unit/*.cpp)
  list(FILTER unit_tests EXCLUDE REGEX "/main\\.cpp$")
endif()
lockstep_program(lockstep_tests ${unit_tests} $<TARGET_OBJECTS:lockstep_test_main>)
# Every translation unit pays for LibTorch and for the engine once, so the many small files are compiled as few.
set_target_properties(lockstep_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 9)
set_source_files_properties(unit/property.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # Large enough by itself.

file(GLOB gpu_tests CONFIGURE_DEPENDS gpu/*.cpp)
lockstep_program(lockstep_gpu_tests ${gpu_tests} $<TARGET_OBJECTS:lockstep_test_main> EXCLUDE_FROM_ALL)

file(GLOB programs CONFIGURE_DEPENDS programs/*.cpp)
foreach(source IN LISTS programs)
  cmake_path(GET source STEM name)
  if(name STREQUAL shm_threads)
    lockstep_program(${name} ${source} C10_ONLY)
  elseif(name STREQUAL kernels)
    lockstep_program(${name} ${source} C10_ONLY)
    target_compile_options(${name} PRIVATE -O2)
  else()
    lockstep_program(${name} ${source})
  endif()
endforeach()

# These link only with LOCKSTEP_SANITIZE=fuzzer, which supplies their main().
file(GLOB fuzzers CONFIGURE_DEPENDS fuzz/*.cpp)
foreach(source IN LISTS fuzzers)
  cmake_path(GET source STEM name)
  lockstep_program(fuzz_${name} ${source} C10_ONLY EXCLUDE_FROM_ALL)
endforeach()

# Tests that compile code borrow this target's entry in compile_commands.json, and so the precompiled header.
add_library(lockstep_probe OBJECT ${PROJECT_BINARY_DIR}/empty.cpp)
lockstep_use_pch(lockstep_probe)

get_target_property(torch lockstep::dependencies LOCKSTEP_TORCH_ROOT)
get_target_property(includes lockstep::dependencies INTERFACE_INCLUDE_DIRECTORIES)
find_path(ranges range/v3/version.hpp NO_CACHE HINTS ${includes})
file(CONFIGURE OUTPUT toolchain.json CONTENT
  [[{"cmake": "@CMAKE_COMMAND@", "compiler": "@CMAKE_CXX_COMPILER@", "torch": "@torch@", "ranges": "@ranges@"}]])
