lockstep_program(bench_worker worker.cpp OPTIMIZE)
lockstep_program(bench_gradient_memory gradient_memory.cpp)
lockstep_program(bench_recipes recipes.cpp)
lockstep_program(bench_save save.cpp OPTIMIZE EXCLUDE_FROM_ALL)
lockstep_program(bench_sharding sharding.cpp OPTIMIZE EXCLUDE_FROM_ALL)
lockstep_program(bench_recovery recovery.cpp OPTIMIZE EXCLUDE_FROM_ALL)
add_custom_target(benchmarks DEPENDS bench_worker bench_recovery bench_sharding bench_gradient_memory bench_recipes bench_save)
add_subdirectory(gpu)

# `bench.py compile` runs the compiler itself: this is its command, one word a line, as a consumer would get it.
# CMake leaves /usr/include out too: naming it with -isystem hides the C headers from libstdc++.
set(includes "$<FILTER:$<TARGET_PROPERTY:lockstep,INTERFACE_INCLUDE_DIRECTORIES>,EXCLUDE,^/usr/include/?$>")
set(definitions "$<TARGET_PROPERTY:lockstep,INTERFACE_COMPILE_DEFINITIONS>")
file(GENERATE OUTPUT ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/bench_compiler.txt CONTENT
  "${CMAKE_CXX_COMPILER}\n-std=c++20\n-isystem\n$<JOIN:${includes},\n-isystem\n>\n-D$<JOIN:${definitions},\n-D>\n")
