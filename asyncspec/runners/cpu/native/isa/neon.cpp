#if defined(__aarch64__)

#include <arm_neon.h>

#include "../kernels.h"

namespace asyncspec {
namespace {

constexpr bool kDotProduct = false;

#include "neon.h"

// The kernels, on those operations.
#include "../kernels/all.h"

}  // namespace

constinit const Kernels kNeon = kernels_named("neon");

}  // namespace asyncspec

#endif
