lockstep_program(gpt main.cpp)
target_compile_definitions(gpt PRIVATE
  GPT_DEFAULT_TEXT="${PROJECT_SOURCE_DIR}/include/lockstep"
  GPT_CHECKPOINTS="${PROJECT_BINARY_DIR}/gpt-checkpoints")
