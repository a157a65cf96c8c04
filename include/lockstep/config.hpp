// The version and the feature switches.
#pragma once

#define LOCKSTEP_VERSION_MAJOR 0
#define LOCKSTEP_VERSION_MINOR 1
#define LOCKSTEP_VERSION_PATCH 0

// The CMake target sets these where LibTorch has the backend.
#ifndef LOCKSTEP_WITH_GLOO
#define LOCKSTEP_WITH_GLOO 0
#endif
#ifndef LOCKSTEP_WITH_NCCL
#define LOCKSTEP_WITH_NCCL 0
#endif

#if (LOCKSTEP_WITH_GLOO && !defined(USE_C10D_GLOO)) || (LOCKSTEP_WITH_NCCL && !defined(USE_C10D_NCCL))
#error "lockstep: LOCKSTEP_WITH_GLOO needs -DUSE_C10D_GLOO too, and LOCKSTEP_WITH_NCCL needs -DUSE_C10D_NCCL"
#endif

// The CMake target lockstep::compiled sets this. The definitions in the *-inl.hpp files are then built once, in that
// library, and not in every file that includes lockstep.
#ifndef LOCKSTEP_COMPILED
#define LOCKSTEP_COMPILED 0
#endif
#if LOCKSTEP_COMPILED
#define LOCKSTEP_INLINE
#else
#define LOCKSTEP_INLINE inline
#endif

// Everything lives in an inline namespace named after the switches, so files built with different ones fail to link
// together instead of sharing whichever inline function the linker saw first.
#if LOCKSTEP_WITH_GLOO && LOCKSTEP_WITH_NCCL
#define LOCKSTEP_ABI shm_gloo_nccl
#elif LOCKSTEP_WITH_GLOO
#define LOCKSTEP_ABI shm_gloo
#elif LOCKSTEP_WITH_NCCL
#define LOCKSTEP_ABI shm_nccl
#else
#define LOCKSTEP_ABI shm_only
#endif
