lockstep_program(finetune main.cpp)
