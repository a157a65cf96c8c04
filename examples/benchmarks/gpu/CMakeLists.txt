# On a GPU the host's share of a step is what is measured. Without one, this only has to run.
option(LOCKSTEP_OPTIMIZE_GPU_BENCHMARK "Build bench_gpu with optimisation, as ./dev gpu does" OFF)
if(LOCKSTEP_OPTIMIZE_GPU_BENCHMARK)
  lockstep_program(bench_gpu worker.cpp OPTIMIZE)
else()
  lockstep_program(bench_gpu worker.cpp)
endif()
lockstep_program(bench_aten_calls aten_calls.cpp)
