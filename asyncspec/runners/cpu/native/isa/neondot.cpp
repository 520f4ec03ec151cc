#if defined(__aarch64__)

#include <arm_neon.h>

#include "../kernels.h"

BEGIN_TARGET("arch=armv8.2-a+dotprod")

namespace asyncspec {
namespace {

constexpr bool kDotProduct = true;

#include "neon.h"

// The kernels, on those operations.
#include "../kernels/all.h"

}  // namespace

constinit const Kernels kNeonDot = kernels_named("neondot");

}  // namespace asyncspec

END_TARGET

#endif
