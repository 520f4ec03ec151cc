// The vector operations of avx512.cpp and avx512vnni.cpp. Each includes this file inside its own namespace.

constexpr int kLanes = 16;
constexpr int kTileRows = 12;
constexpr int kTileVectors = 4;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Pairs = __m512i;
using Sums = Ints;

Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
bool any(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }

__m256i load_half_vector(const void* source) { return _mm256_loadu_si256(static_cast<const __m256i*>(source)); }

Floats load(const Bfloat16* source) { return Floats(Ints(_mm512_cvtepu16_epi32(load_half_vector(source))) << 16); }
Floats load(const Float16* source) { return _mm512_cvtph_ps(load_half_vector(source)); }

void store(Float16* target, Floats values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(target), _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

Pairs load_pairs(const int8_t* source) { return _mm512_cvtepi8_epi16(load_half_vector(source)); }
Pairs repeat_pair(int32_t pair) { return _mm512_set1_epi32(pair); }

Ints repeat_table(const int8_t* table) {
  return Ints(_mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table))));
}

Ints magnitudes(Ints bytes) { return Ints(_mm512_abs_epi8(__m512i(bytes))); }

Ints with_signs(Ints bytes, Ints signs) {
  return Ints(_mm512_mask_sub_epi8(__m512i(bytes), _mm512_movepi8_mask(__m512i(signs)), __m512i{}, __m512i(bytes)));
}

Ints load_bytes(const int8_t* source) {
  return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
}

void store_bytes(int8_t* target, Ints values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), _mm512_cvtsepi32_epi8(__m512i(values)));
}

#define VNNI_PREFIX ""
#include "x86.h"
