set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(LOCKSTEP_UNIT_TESTS "*" CACHE STRING "The files of tests/unit to build, as a list of names without .cpp")

find_path(doctest doctest/doctest.h NO_CACHE)
if(NOT doctest)
  message(FATAL_ERROR "lockstep: the tests need doctest. Install it (Debian: doctest-dev; conda-forge: doctest), "
                      "or pass -DLOCKSTEP_BUILD_TESTS=OFF.")
endif()
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
include_directories(SYSTEM ${doctest})

file(GLOB main CONFIGURE_DEPENDS unit/main.cpp)
if(main)
lockstep_program(lockstep_tests)
lockstep_program(lockstep_gpu_tests)
add_library(lockstep_test_main OBJECT unit/main.cpp)
lockstep_use_pch(lockstep_test_main)

lockstep_select(unit_tests LOCKSTEP_UNIT_TESTS unit/*.cpp)
list(FILTER unit_tests EXCLUDE REGEX "/main\\.cpp$")
target_sources(lockstep_tests PRIVATE ${unit_tests} $<TARGET_OBJECTS:lockstep_test_main>)

file(GLOB gpu_tests CONFIGURE_DEPENDS gpu/*.cpp)
target_sources(lockstep_gpu_tests PRIVATE ${gpu_tests} $<TARGET_OBJECTS:lockstep_test_main>)
set_target_properties(lockstep_gpu_tests PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

file(GLOB programs CONFIGURE_DEPENDS programs/*.cpp)
foreach(source IN LISTS programs)
  cmake_path(GET source STEM name)
  if(name STREQUAL shm_threads)
    lockstep_program(${name} ${source} C10_ONLY)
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
