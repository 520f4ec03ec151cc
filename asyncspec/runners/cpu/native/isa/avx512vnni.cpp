#if defined(__x86_64__)

#include <immintrin.h>

#include "../kernels.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

namespace asyncspec {
namespace {

#include "avx512.h"

// In assembly because, given the intrinsic, GCC copies every sum to another register and back.
Sums add_products(Sums sums, Pairs a, Pairs b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

#include "../kernels/all.h"

}  // namespace

constinit const Kernels kAvx512Vnni = kernels_named("avx512vnni");

}  // namespace asyncspec

END_TARGET

#endif
