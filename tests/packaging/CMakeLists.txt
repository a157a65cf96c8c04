# A user's project, which gets lockstep in whichever way its variables say.
cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

if(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(lockstep GIT_REPOSITORY ${GIT_URL} GIT_TAG main)
  FetchContent_MakeAvailable(lockstep)
elseif(CHECKOUT)
  add_subdirectory(${CHECKOUT} lockstep)
else()
  find_package(lockstep 0.1 REQUIRED)
endif()

add_executable(consumer main.cpp train.cpp)
set(TARGET lockstep::lockstep CACHE STRING "The target to link")
target_link_libraries(consumer PRIVATE ${TARGET})
