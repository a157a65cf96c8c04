# Defines lockstep::dependencies. It is installed too, so the switches follow the LibTorch of the project that uses
# lockstep, not of the one that installed it.
#
# LibTorch is located as find_package(Torch) would locate it, but TorchConfig.cmake is not run: for a CUDA build it
# demands nvcc and probes for GPUs, though lockstep compiles no CUDA code, and its targets are not visible to a parent
# project.

# Sets torch_root and torch_version, or torch_problem.
function(_lockstep_locate_torch)
  set(advice "Install one with `pip install torch` and add -DCMAKE_PREFIX_PATH=\"$(python -c 'import torch; \
print(torch.utils.cmake_prefix_path)')\", or point CMAKE_PREFIX_PATH at a conda environment or an unpacked LibTorch.")
  find_path(folder TorchConfig.cmake NO_CACHE NO_DEFAULT_PATH
    PATHS ${Torch_DIR} ${Torch_ROOT} ENV Torch_DIR ENV Torch_ROOT ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
          ENV CONDA_PREFIX ${CMAKE_SYSTEM_PREFIX_PATH}
    PATH_SUFFIXES share/cmake/Torch Torch)
  if(NOT folder)
    set(torch_problem "lockstep: LibTorch was not found. ${advice}" PARENT_SCOPE)
    return()
  endif()

  file(REAL_PATH "${folder}" folder)
  get_filename_component(root "${folder}/../../.." ABSOLUTE)
  file(STRINGS "${folder}/TorchConfigVersion.cmake" line REGEX "^set\\(PACKAGE_VERSION " LIMIT_COUNT 1)
  string(REGEX MATCH "[0-9]+(\\.[0-9]+)+" version "${line}")
  if(version VERSION_LESS 2.10)
    set(torch_problem "lockstep: LibTorch 2.10 or later is needed, but ${root} holds ${version}. ${advice}" PARENT_SCOPE)
  elseif(NOT EXISTS "${root}/lib/libtorch_cpu.so")
    set(torch_problem "lockstep: a shared LibTorch is needed, but ${root}/lib has no libtorch_cpu.so. ${advice}"
        PARENT_SCOPE)
  elseif(version VERSION_GREATER_EQUAL 2.15)
    message(STATUS "lockstep: LibTorch ${version} is newer than the supported 2.10 to 2.14")
  endif()
  set(torch_root "${root}" PARENT_SCOPE)
  set(torch_version "${version}" PARENT_SCOPE)
endfunction()

# Sets nccl_includes and nccl_libraries to what ProcessGroupNCCL.hpp needs, or nccl_problem.
function(_lockstep_locate_nccl root)
  # A wheel's NVIDIA packages lie beside it; conda's share its prefix.
  file(GLOB beside "${root}/../nvidia/*" "${root}/targets/*")
  find_package(CUDAToolkit QUIET)

  # The layout of ProcessGroupNCCL depends on NCCL's version, so a system nccl.h must never stand in for LibTorch's.
  find_path(nccl nccl.h NO_CACHE NO_DEFAULT_PATH PATHS ${LOCKSTEP_NCCL_ROOT} ${root} ${beside} PATH_SUFFIXES include)
  if(NOT nccl)
    set(nccl_problem "set LOCKSTEP_NCCL_ROOT to the prefix of the NCCL that LibTorch was built with" PARENT_SCOPE)
    return()
  endif()

  set(includes "${nccl}")
  foreach(header cuda_runtime.h crt/host_config.h nv/target cublas_v2.h cusparse.h cusolverDn.h)
    set(folder NOTFOUND)
    find_path(folder ${header} NO_CACHE NO_DEFAULT_PATH PATHS ${root} ${beside} ${CUDAToolkit_INCLUDE_DIRS}
              PATH_SUFFIXES include)
    if(NOT folder)
      set(nccl_problem "<${header}> is missing; install a CUDA toolkit or set CUDAToolkit_ROOT" PARENT_SCOPE)
      return()
    endif()
    list(APPEND includes "${folder}")
  endforeach()
  list(REMOVE_DUPLICATES includes)

  # Prefer the runtime that LibTorch itself loads; wheels have no unversioned name for it.
  find_library(cudart NAMES libcudart.so.13 libcudart.so.12 cudart NAMES_PER_DIR NO_CACHE NO_DEFAULT_PATH
               PATHS ${root} ${beside} ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib)
  if(NOT cudart)
    set(nccl_problem "libcudart is missing; install a CUDA toolkit or set CUDAToolkit_ROOT" PARENT_SCOPE)
    return()
  endif()
  set(nccl_includes "${includes}" PARENT_SCOPE)
  set(nccl_libraries "${cudart}" PARENT_SCOPE)
endfunction()

# `problem_out` names a variable that receives one message if a required dependency is unusable, and is empty otherwise.
function(lockstep_find_dependencies gloo_stand_ins problem_out)
  set(${problem_out} "" PARENT_SCOPE)
  if(TARGET lockstep::dependencies)
    return()
  endif()
  # A find_* command does nothing if its variable is set, and a function sees its caller's variables.
  foreach(name folder nccl cudart ranges json)
    set(${name} NOTFOUND)
  endforeach()

  set(oldest_GNU 11)
  set(oldest_Clang 14)
  if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
    set(${problem_out} "lockstep: g++ ${oldest_GNU} or clang ${oldest_Clang} or later is needed, but \
${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. Set CMAKE_CXX_COMPILER in a fresh build folder." PARENT_SCOPE)
    return()
  endif()

  _lockstep_locate_torch()
  if(torch_problem)
    set(${problem_out} "${torch_problem}" PARENT_SCOPE)
    return()
  endif()

  set(includes "${torch_root}/include" "${torch_root}/include/torch/csrc/api/include")
  if(TARGET range-v3::range-v3)
    set(libraries range-v3::range-v3)
  else()
    set(libraries "")
    find_path(ranges range/v3/version.hpp NO_CACHE HINTS "${torch_root}/include")
    if(NOT ranges)
      set(${problem_out} "lockstep: range-v3 was not found. Install it (Debian: librange-v3-dev; conda-forge: \
range-v3), or add its prefix to CMAKE_PREFIX_PATH." PARENT_SCOPE)
      return()
    endif()
    file(READ "${ranges}/range/v3/version.hpp" text)
    string(REGEX MATCH "RANGE_V3_MAJOR ([0-9]+).*RANGE_V3_MINOR ([0-9]+)" _ "${text}")
    if("${CMAKE_MATCH_1}.${CMAKE_MATCH_2}" VERSION_LESS 0.12)
      set(${problem_out} "lockstep: range-v3 0.12 or later is needed, but ${ranges} holds \
${CMAKE_MATCH_1}.${CMAKE_MATCH_2}. Add the prefix of a newer one to CMAKE_PREFIX_PATH." PARENT_SCOPE)
      return()
    endif()
    list(APPEND includes "${ranges}")
  endif()

  # LibTorch's headers must see the macros that it was built with.
  file(STRINGS "${torch_root}/share/cmake/Caffe2/Caffe2Targets.cmake" lines REGEX "INTERFACE_COMPILE_DEFINITIONS")
  string(REGEX MATCHALL "USE_[A-Z0-9_]+" definitions "${lines}")
  set(features shm)

  if(USE_C10D_GLOO IN_LIST definitions)
    list(APPEND features gloo)
    list(APPEND definitions LOCKSTEP_WITH_GLOO=1)
    if(NOT EXISTS "${torch_root}/include/gloo/context.h")
      list(APPEND includes "${gloo_stand_ins}")
    endif()
  endif()

  if(USE_C10D_NCCL IN_LIST definitions)
    _lockstep_locate_nccl("${torch_root}")
    if(nccl_problem)
      message(STATUS "lockstep: building without NCCL: ${nccl_problem}")
      list(REMOVE_ITEM definitions USE_C10D_NCCL)
    else()
      list(APPEND features nccl)
      list(APPEND definitions LOCKSTEP_WITH_NCCL=1)
      list(APPEND includes ${nccl_includes})
      list(APPEND libraries ${nccl_libraries})
    endif()
  endif()

  # lockstep does not use it, but programs may count on this target for it.
  find_path(json nlohmann/json.hpp NO_CACHE HINTS "${torch_root}/include")
  if(json)
    list(APPEND definitions LOCKSTEP_WITH_JSON=1)
    list(APPEND includes "${json}")
  endif()

  # The 2.11 wheel exports parts of std::filesystem, and its remove_all crashes. The first library to be linked wins.
  list(APPEND libraries stdc++)
  foreach(name torch torch_cpu c10)
    list(APPEND libraries "${torch_root}/lib/lib${name}.so")
  endforeach()
  set(has_cuda FALSE)
  if(EXISTS "${torch_root}/lib/libtorch_cuda.so")
    set(has_cuda TRUE)
    # Its kernels register themselves on loading, so it must be linked even if no symbol of it is named.
    list(APPEND libraries "-Wl,--push-state,--no-as-needed,\"${torch_root}/lib/libtorch_cuda.so\",--pop-state"
         "${torch_root}/lib/libc10_cuda.so")
  endif()
  list(REMOVE_DUPLICATES includes)

  add_library(lockstep::dependencies INTERFACE IMPORTED GLOBAL)
  set_target_properties(lockstep::dependencies PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${includes}"
    INTERFACE_COMPILE_DEFINITIONS "${definitions}"
    INTERFACE_COMPILE_OPTIONS -pthread
    INTERFACE_LINK_LIBRARIES "${libraries};-pthread"
    # A conda LibTorch needs the newer libstdc++ beside it; with the system's, linking fails on CXXABI symbols.
    INTERFACE_LINK_DIRECTORIES "${torch_root}/lib"
    LOCKSTEP_TORCH_ROOT "${torch_root}"
    LOCKSTEP_TORCH_HAS_CUDA ${has_cuda})
  list(JOIN features ", " features)
  message(STATUS "lockstep: LibTorch ${torch_version} in ${torch_root}, with ${features}")
endfunction()
