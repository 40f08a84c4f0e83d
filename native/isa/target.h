// Compiles a region for an instruction set. Compiler flags would also reach the standard library's
// inline functions, and the linker may keep that copy for CPUs that cannot run it.
#pragma once

#include "kernels.h"

#if defined(__x86_64__)
// GCC 12 warns about its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define HEADWAY_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define HEADWAY_BEGIN_TARGET(features) \
  HEADWAY_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define HEADWAY_END_TARGET HEADWAY_PRAGMA(clang attribute pop)
#else
#define HEADWAY_BEGIN_TARGET(features) \
  HEADWAY_PRAGMA(GCC push_options) HEADWAY_PRAGMA(GCC target(features))
#define HEADWAY_END_TARGET HEADWAY_PRAGMA(GCC pop_options)
#endif
