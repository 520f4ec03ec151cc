// The vector operations of neon.cpp and neondot.cpp. Each includes this file inside its own namespace.

constexpr int kLanes = 4;
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Pairs = int16x8_t;

// The two products of a pair are accumulated in separate lanes. `total` adds them at the end of a group.
struct Sums {
  int32x4_t low, high;
};

Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)); }

uint16x4_t load_half_vector(const void* source) { return vld1_u16(static_cast<const uint16_t*>(source)); }

Floats load(const Bfloat16* source) { return Floats(vshll_n_u16(load_half_vector(source), 16)); }
Floats load(const Float16* source) { return vcvt_f32_f16(vreinterpret_f16_u16(load_half_vector(source))); }

void store(Float16* target, Floats values) {
  vst1_u16(reinterpret_cast<uint16_t*>(target), vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

Pairs load_pairs(const int8_t* source) { return vmovl_s8(vld1_s8(source)); }
Pairs repeat_pair(int32_t pair) { return vreinterpretq_s16_s32(vdupq_n_s32(pair)); }
Ints total(Sums sums) { return vpaddq_s32(sums.low, sums.high); }

Sums add_products(Sums sums, Pairs a, Pairs b) {
  return {vmlal_s16(sums.low, vget_low_s16(a), vget_low_s16(b)), vmlal_high_s16(sums.high, a, b)};
}

#include "plain_quads.h"

Ints repeat_table(const int8_t* table) { return Ints(vld1q_s8(table)); }
Ints look_up(Ints table, Ints codes) { return Ints(vqtbl1q_s8(int8x16_t(table), uint8x16_t(codes))); }

template <Range>
Ints add_quads(Ints sums, Ints levels, Ints inputs) {
  if constexpr (kDotProduct) {
    // In assembly because older compilers hide the intrinsic unless the whole file is compiled for it.
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(levels), "w"(inputs));
    return sums;
  }
  const int8x16_t a = int8x16_t(levels), b = int8x16_t(inputs);
  return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}
