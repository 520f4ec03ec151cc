#if defined(__x86_64__)

#include <immintrin.h>

#include "../kernels.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")

namespace asyncspec {
namespace {

constexpr bool kVnni = false;

#include "avx512.h"

// The kernels, on those operations.
#include "../kernels/all.h"

}  // namespace

constinit const Kernels kAvx512 = kernels_named("avx512");

}  // namespace asyncspec

END_TARGET

#endif
