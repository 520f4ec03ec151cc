#if defined(__x86_64__)

#include <immintrin.h>

#include "../kernels.h"

BEGIN_TARGET("avx2,fma,f16c")

namespace asyncspec {
namespace {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Pairs = __m256i;
using Sums = Ints;

Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
bool any(Ints mask) { return _mm256_movemask_ps(Floats(mask)); }

__m128i load_half_vector(const void* source) { return _mm_loadu_si128(static_cast<const __m128i*>(source)); }

Floats load(const Bfloat16* source) { return Floats(Ints(_mm256_cvtepu16_epi32(load_half_vector(source))) << 16); }
Floats load(const Float16* source) { return _mm256_cvtph_ps(load_half_vector(source)); }

void store(Float16* target, Floats values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

Pairs load_pairs(const int8_t* source) { return _mm256_cvtepi8_epi16(load_half_vector(source)); }
// Broadcasts the bits as a float, because every CPU can do that as part of the load.
Pairs repeat_pair(int32_t pair) { return Pairs(_mm256_set1_ps(std::bit_cast<float>(pair))); }
Ints total(Sums sums) { return sums; }

// In assembly because, given the intrinsics, GCC reorders the additions and runs out of registers.
Sums add_products(Sums sums, Pairs a, Pairs b) {
  Pairs products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
  return sums;
}

#include "../kernels/all.h"

}  // namespace

constinit const Kernels kAvx2 = kernels_named("avx2");

}  // namespace asyncspec

END_TARGET

#endif
