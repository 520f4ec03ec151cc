// The vector operations that each instruction set must supply, here in plain C++ with the compiler's generic vectors.

#include "../kernels.h"

namespace asyncspec {
namespace {

constexpr int kLanes = 4;        // floats in a vector
constexpr int kTileRows = 4;     // a product keeps this many rows by two vectors in registers
constexpr int kTileVectors = 4;  // attention keeps kTileQueries by this many vectors in registers

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Sums = Ints;  // each lane accumulates the products of its pairs

// Two small integers in each lane.
struct Pairs {
  Ints first, second;
};

Floats fma(Floats a, Floats b, Floats c) {
  const auto lane = [&](int i) { return std::fma(a[i], b[i], c[i]); };
  return Floats{lane(0), lane(1), lane(2), lane(3)};
}

bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

template <class T>
Ints load_bits(const T* source) {
  return Ints{int(source[0]), int(source[1]), int(source[2]), int(source[3])};
}

Floats load(const Bfloat16* source) { return Floats(load_bits(source) << 16); }

Floats load(const Float16* source) {
  const Ints bits = load_bits(source), magnitude = bits & 0x7FFF;
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224 << 23 : 112 << 23);
  return Floats((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// Rounds to nearest, ties to even. The values must be within float16's range.
void store(Float16* target, Floats values) {
  const Ints magnitude = Ints(values) & 0x7FFFFFFF;
  const Ints subnormal = Ints(Floats(magnitude) + 0.5f) - (126 << 23);
  const Ints normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const Ints bits = (magnitude < 113 << 23 ? subnormal : normal) | (Ints(values) >> 16 & 0x8000);
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = Float16(bits[lane]);
}

Pairs load_pairs(const int8_t* source) {
  return {Ints{source[0], source[2], source[4], source[6]}, Ints{source[1], source[3], source[5], source[7]}};
}

Pairs repeat_pair(int32_t pair) { return {Ints{} + int16_t(pair), Ints{} + (pair >> 16)}; }
Ints total(Sums sums) { return sums; }
Sums add_products(Sums sums, Pairs a, Pairs b) { return sums + a.first * b.first + a.second * b.second; }

#include "plain_quads.h"

using Bytes = int8_t __attribute__((vector_size(16)));

Ints repeat_table(const int8_t* table) {
  Ints repeated;
  std::memcpy(&repeated, table, sizeof repeated);
  return repeated;
}

Ints look_up(Ints table, Ints codes) {
  Bytes levels = {};
  for (int i = 0; i < 16; ++i) levels[i] = Bytes(table)[Bytes(codes)[i]];
  return Ints(levels);
}

template <Range>
Ints add_quads(Ints sums, Ints levels, Ints inputs) {
  for (int shift : {0, 8, 16, 24}) sums += (levels << shift >> 24) * (inputs << shift >> 24);
  return sums;
}

#include "../kernels/all.h"

}  // namespace

constinit const Kernels kPortable = kernels_named("portable");

}  // namespace asyncspec
