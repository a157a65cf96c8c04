cmake_minimum_required(VERSION 3.25)

file(READ include/lockstep/config.hpp config)
string(REGEX MATCH "_MAJOR ([0-9]+).*_MINOR ([0-9]+).*_PATCH ([0-9]+)" _ "${config}")
project(lockstep VERSION ${CMAKE_MATCH_1}.${CMAKE_MATCH_2}.${CMAKE_MATCH_3} LANGUAGES CXX)

option(LOCKSTEP_BUILD_TESTS "Build lockstep's tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_INSTALL "Add lockstep's install rules" ${PROJECT_IS_TOP_LEVEL})

include(.cmake/dependencies.cmake)
lockstep_find_dependencies(${PROJECT_SOURCE_DIR}/include/gloo_stand_ins problem)
if(problem)
  message(FATAL_ERROR "${problem}")
endif()

add_library(lockstep INTERFACE)
add_library(lockstep::lockstep ALIAS lockstep)
target_compile_features(lockstep INTERFACE cxx_std_20)
target_include_directories(lockstep INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(lockstep INTERFACE lockstep::dependencies)

include(.cmake/compiled.cmake)
lockstep_add_compiled(${PROJECT_BINARY_DIR}/compiled)

if(LOCKSTEP_INSTALL)
  include(.cmake/install.cmake)
endif()

if(LOCKSTEP_BUILD_TESTS)
  include(.cmake/programs.cmake)
  add_subdirectory(tests)
  add_subdirectory(examples)
endif()
