lockstep_program(exported_speed main.cpp OPTIMIZE EXCLUDE_FROM_ALL)
