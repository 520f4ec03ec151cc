// What neon.h and portable.cpp do alike for levels, four in each lane: they multiply signed bytes into 32-bit sums.

constexpr int kLevelBias = 0;          // what is added to levels that may be negative
constexpr bool kRangesDiffer = false;  // whether the functions of a sum depend on the Range

Ints repeat_quad(int32_t quad) { return Ints{} + quad; }

void store_bytes(int8_t* target, Ints values) {
  for (int lane = 0; lane < kLanes; ++lane) target[lane] = int8_t(values[lane]);
}

Ints load_bytes(const int8_t* source) { return Ints{source[0], source[1], source[2], source[3]}; }

// A sum begins as a repeated start, and goes through `add_quads` and `end_quads`.
template <Range>
Ints end_quads(Ints sums) {
  return sums;
}
