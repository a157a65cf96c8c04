lockstep_program(embeddings main.cpp)
