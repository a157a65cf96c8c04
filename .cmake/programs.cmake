# How the project's own tests and examples are built. None of this reaches a consumer.
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers for tests and examples: address,undefined or thread")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

add_library(lockstep_strict INTERFACE)
target_link_libraries(lockstep_strict INTERFACE lockstep::lockstep)
target_compile_options(lockstep_strict INTERFACE -Wall -Wextra -Werror)
if(LOCKSTEP_SANITIZE)
  target_compile_options(lockstep_strict INTERFACE
    -fsanitize=${LOCKSTEP_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  target_link_options(lockstep_strict INTERFACE -fsanitize=${LOCKSTEP_SANITIZE})
endif()

# One precompiled header serves every unoptimised program. It holds none of our headers, so editing them keeps it.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/pch.cpp CONTENT "")
add_library(lockstep_pch OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/pch.cpp)
target_link_libraries(lockstep_pch PRIVATE lockstep_strict)
target_compile_options(lockstep_pch PRIVATE -O0)
target_precompile_headers(lockstep_pch PRIVATE ${CMAKE_CURRENT_LIST_DIR}/third_party.hpp)

# lockstep_program(NAME SOURCES... [OPTIMIZE] [EXCLUDE_FROM_ALL])
# Most time goes to LibTorch's kernels or to the compiler, so programs are -O0 unless they ask to be optimised.
function(lockstep_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "OPTIMIZE;EXCLUDE_FROM_ALL" "" SOURCES)
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE lockstep_strict)
  set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ${arg_EXCLUDE_FROM_ALL})
  if(arg_OPTIMIZE)
    target_compile_options(${name} PRIVATE -O2)
  else()
    target_compile_options(${name} PRIVATE -O0)
    target_precompile_headers(${name} REUSE_FROM lockstep_pch)
  endif()
endfunction()
