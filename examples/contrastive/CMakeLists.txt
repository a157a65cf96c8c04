find_package(ZLIB QUIET)
if(NOT ZLIB_FOUND)
  message(WARNING "lockstep: contrastive is not built without zlib (Debian: zlib1g-dev; conda-forge: zlib)")
  return()
endif()

lockstep_program(contrastive main.cpp)
target_link_libraries(contrastive PRIVATE ZLIB::ZLIB)
