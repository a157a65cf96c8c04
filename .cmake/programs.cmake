# How the project's own tests and examples are built. None of this reaches a consumer.
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers for tests and examples, as -fsanitize takes them")
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

add_compile_options(-Wall -Wextra -Werror)
if(LOCKSTEP_SANITIZE)
  add_compile_options(-fsanitize=${LOCKSTEP_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${LOCKSTEP_SANITIZE})
endif()

# The default linker spends seconds on LibTorch's symbols, for every program.
include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=lld LOCKSTEP_HAS_LLD)
if(LOCKSTEP_HAS_LLD)
  add_link_options(-fuse-ld=lld)
endif()

# One precompiled header serves every unoptimised program. It holds none of our headers, so editing them keeps it.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
add_library(lockstep_pch OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cpp)
target_link_libraries(lockstep_pch PRIVATE lockstep::lockstep)
target_compile_options(lockstep_pch PRIVATE -O0)
target_precompile_headers(lockstep_pch PRIVATE ${CMAKE_CURRENT_LIST_DIR}/third_party.hpp)

function(lockstep_use_pch name)
  target_link_libraries(${name} PRIVATE lockstep::lockstep)
  target_compile_options(${name} PRIVATE -O0)
  target_precompile_headers(${name} REUSE_FROM lockstep_pch)
endfunction()

# Our own programs link lockstep::compiled. With clang it has a source for each folder, so that an edit rebuilds
# little. g++ pays too much for each further source.
file(GLOB_RECURSE definitions CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
     ${PROJECT_SOURCE_DIR}/include/lockstep/*-inl.hpp)
list(TRANSFORM definitions REPLACE "^lockstep/([^/]+)/.*" "\\1" OUTPUT_VARIABLE folders)
list(REMOVE_DUPLICATES folders)
set(sources "")
foreach(folder IN LISTS folders)
  set(includes ${definitions})
  list(FILTER includes INCLUDE REGEX "^lockstep/${folder}/")
  list(TRANSFORM includes REPLACE ".+" "#include \"\\0\"\n")
  list(JOIN includes "" includes)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/compiled/${folder}.cpp CONTENT "${includes}")
  list(APPEND sources ${PROJECT_BINARY_DIR}/compiled/${folder}.cpp)
endforeach()
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  set_target_properties(lockstep_compiled PROPERTIES SOURCES "${sources}")
endif()
set_target_properties(lockstep_compiled PROPERTIES POSITION_INDEPENDENT_CODE OFF CXX_STANDARD 20 CXX_EXTENSIONS OFF)
# The target is older than the warnings and sanitizers above.
get_directory_property(options COMPILE_OPTIONS)
target_compile_options(lockstep_compiled PRIVATE ${options})
lockstep_use_pch(lockstep_compiled)

# lockstep_program(NAME SOURCES... [OPTIMIZE | C10_ONLY] [EXCLUDE_FROM_ALL])
# Most time goes to LibTorch's kernels or to the compiler, so programs are -O0 unless they ask to be optimised.
# OPTIMIZE programs use lockstep header-only; the others link lockstep::compiled.
# C10_ONLY is for programs without tensors, which sanitizers and fuzzers then run without loading the rest of LibTorch.
function(lockstep_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "OPTIMIZE;C10_ONLY;EXCLUDE_FROM_ALL" "" SOURCES)
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS} ${arg_SOURCES})
  set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ${arg_EXCLUDE_FROM_ALL})
  if(arg_OPTIMIZE)
    target_link_libraries(${name} PRIVATE lockstep::lockstep)
    target_compile_options(${name} PRIVATE -O2)
  elseif(arg_C10_ONLY)
    get_target_property(includes lockstep::dependencies INTERFACE_INCLUDE_DIRECTORIES)
    get_target_property(definitions lockstep::dependencies INTERFACE_COMPILE_DEFINITIONS)
    get_target_property(torch lockstep::dependencies LOCKSTEP_TORCH_ROOT)
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include)
    target_include_directories(${name} SYSTEM PRIVATE ${includes})
    target_compile_definitions(${name} PRIVATE ${definitions})
    target_compile_options(${name} PRIVATE -O1 -pthread)
    target_link_directories(${name} PRIVATE ${torch}/lib)
    target_link_libraries(${name} PRIVATE ${torch}/lib/libc10.so -pthread)
  else()
    lockstep_use_pch(${name})
    target_link_libraries(${name} PRIVATE lockstep::compiled)
  endif()
endfunction()
