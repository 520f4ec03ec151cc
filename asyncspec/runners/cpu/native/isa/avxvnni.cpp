#if defined(__x86_64__)

#include <immintrin.h>

#include "../kernels.h"

BEGIN_TARGET("avx2,fma,f16c")

namespace asyncspec {
namespace {

constexpr bool kVnni = true;

#include "avx2.h"

// The kernels, on those operations.
#include "../kernels/all.h"

}  // namespace

constinit const Kernels kAvxVnni = kernels_named("avxvnni");

}  // namespace asyncspec

END_TARGET

#endif
