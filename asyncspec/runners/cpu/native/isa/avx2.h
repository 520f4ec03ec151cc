// The vector operations of avx2.cpp and avxvnni.cpp. Each includes this file inside its own namespace.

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

Ints repeat_table(const int8_t* table) { return Ints(_mm256_broadcastsi128_si256(load_half_vector(table))); }
Ints magnitudes(Ints bytes) { return Ints(_mm256_abs_epi8(__m256i(bytes))); }
Ints with_signs(Ints bytes, Ints signs) { return Ints(_mm256_sign_epi8(__m256i(bytes), __m256i(signs))); }

Ints load_bytes(const int8_t* source) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
}

void store_bytes(int8_t* target, Ints values) {
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(target), _mm_packs_epi16(halves, halves));
}

#define VNNI_PREFIX "%{vex%} "  // or the assembler would choose AVX-512's encoding
#include "x86.h"
