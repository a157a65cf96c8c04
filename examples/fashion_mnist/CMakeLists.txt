find_package(ZLIB QUIET)
if(NOT ZLIB_FOUND)
  message(WARNING "lockstep: fashion_mnist is not built without zlib (Debian: zlib1g-dev; conda-forge: zlib)")
  return()
endif()

lockstep_program(fashion_mnist main.cpp)
target_link_libraries(fashion_mnist PRIVATE ZLIB::ZLIB)
