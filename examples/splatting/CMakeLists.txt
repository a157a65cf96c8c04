lockstep_program(splatting main.cpp)
