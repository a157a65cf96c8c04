# Defines lockstep::compiled, which builds lockstep's non-template code once. It is installed too: the library is
# built in the project that uses it, with that project's compiler and LibTorch, and only if something links it.
function(lockstep_add_compiled folder)
  if(TARGET lockstep::compiled)
    return()
  endif()
  file(CONFIGURE OUTPUT ${folder}/lockstep.cpp CONTENT "#include <lockstep/definitions.hpp>\n")
  add_library(lockstep_compiled STATIC EXCLUDE_FROM_ALL ${folder}/lockstep.cpp)
  add_library(lockstep::compiled ALIAS lockstep_compiled)
  set_target_properties(lockstep_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(lockstep_compiled PUBLIC LOCKSTEP_COMPILED=1)
  target_link_libraries(lockstep_compiled PUBLIC lockstep::lockstep)
endfunction()
