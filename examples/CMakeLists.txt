# Each NAME.cpp here is a program; each folder with a CMakeLists.txt declares its own with lockstep_program().
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(LOCKSTEP_EXAMPLES "*" CACHE STRING "The examples to build, as a list of folder names and file names without .cpp")

lockstep_select(examples LOCKSTEP_EXAMPLES "*.cpp;*/CMakeLists.txt")
foreach(example IN LISTS examples)
  cmake_path(RELATIVE_PATH example)
  string(REGEX MATCH "^[^./]+" name ${example})
  if(example MATCHES "\\.cpp$")
    lockstep_program(${name} ${example})
  else()
    # A program is named after its folder, so the folder's own build files need another place.
    add_subdirectory(${name} ${name}.dir)
  endif()
endforeach()
