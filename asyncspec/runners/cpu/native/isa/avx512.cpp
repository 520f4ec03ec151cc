#if defined(__x86_64__)

#include <immintrin.h>

#include "../kernels.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")

namespace asyncspec {
namespace {

#include "avx512.h"

// In assembly for the reason given in avx2.cpp.
Sums add_products(Sums sums, Pairs a, Pairs b) {
  Pairs products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
}

#include "../kernels/all.h"

}  // namespace

constinit const Kernels kAvx512 = kernels_named("avx512");

}  // namespace asyncspec

END_TARGET

#endif
