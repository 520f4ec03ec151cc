#if defined(__x86_64__)

#include <immintrin.h>

#include "../kernels.h"

BEGIN_TARGET("avx2,fma,f16c")

namespace asyncspec {
namespace {

constexpr bool kVnni = false;

#include "avx2.h"

// The kernels, on those operations.
#include "../kernels/all.h"

}  // namespace

constinit const Kernels kAvx2 = kernels_named("avx2");

}  // namespace asyncspec

END_TARGET

#endif
