# Each NAME.cpp here is a program; each folder with a CMakeLists.txt declares its own with lockstep_program().
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  lockstep_program(${name} ${source})
endforeach()

file(GLOB lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
foreach(list IN LISTS lists)
  cmake_path(GET list PARENT_PATH folder)
  # A program is named after its folder, so the folder's own build files need another place.
  add_subdirectory(${folder} ${folder}.dir)
endforeach()
