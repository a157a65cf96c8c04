# The published weights are safetensors, so this needs nlohmann/json.
get_target_property(definitions lockstep::dependencies INTERFACE_COMPILE_DEFINITIONS)
if("LOCKSTEP_WITH_JSON=1" IN_LIST definitions)
  lockstep_program(finetune main.cpp)
endif()
