// Weights as small integers, called levels, with scales. models/encoding.py explains the fields.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "memory.h"

namespace asyncspec {

constexpr int kChunk = 256;  // inputs whose scales are kept together

enum class Number { int8, half_power, float16, bfloat16, float32 };

struct Field {
  Number type = Number::int8;
  int span = 0;  // inputs that share one number; 0 if the layout has no such field

  constexpr int width() const {
    return type == Number::float32 ? 32 : type == Number::int8 || type == Number::half_power ? 8 : 16;
  }
  int bits() const { return span ? kChunk / span * width() : 0; }  // in a chunk
  bool operator==(const Field&) const = default;
};

enum FieldName { kScale, kOuterScale, kZeros, kOffset, kOuterOffset, kFields };

// What a level may be. Some instruction sets multiply the first two faster. A narrow one is positive, and so near the
// layout's zero that half of a span's products sum within 16 bits. All of four bits or fewer are, unless from a table.
enum class Range { narrow, positive, any };

// A chunk of a block has first the fields, each as [number][output], and then the levels, as [32-bit word][output].
// The levels of 32 inputs take `bits` words. Their low bits come first, and the rest, if any, in words of their own.
// Byte i of a word has bits of inputs i, i + 4, ..., so one shift and one mask give four consecutive levels.
// Six bits go another way; see `six_bits` in kernels/levels.h.
struct Layout {
  int bits = 0;
  int zero = 0;
  std::vector<int8_t> table;  // empty, or the level of each of the 16 codes
  std::array<Field, kFields> fields;
  bool rotated = false;

  bool has(int field) const { return fields[field].span; }
  bool has_offsets() const { return has(kZeros) || has(kOffset); }
  int span() const { return std::min(fields[kScale].span, 32); }  // inputs in one integer sum

  Range range() const {
    const int least = table.empty() ? 0 : *std::min_element(table.begin(), table.end());
    const int most = table.empty() ? (1 << bits) - 1 : *std::max_element(table.begin(), table.end());
    if (bits == 8 || least < 0) return Range::any;
    if (std::max(zero - least, most - zero) * span() / 2 * 127 < 1 << 15) return Range::narrow;
    return table.empty() ? Range::positive : Range::any;
  }

  // The bit of each output at which each field starts, and the one at which the levels do.
  std::array<int, kFields + 1> starts() const {
    std::array<int, kFields + 1> found{};
    for (int f = 0; f < kFields; ++f) found[f + 1] = found[f] + fields[f].bits();
    found[kFields] = round_up(found[kFields], 32);
    return found;
  }

  // Of one output. The last chunk may have fewer levels.
  int words(int inputs) const { return divide_up(inputs, kChunk) * starts()[kFields] / 32 + inputs / 32 * bits; }

  bool operator==(const Layout&) const = default;
};

constexpr int high_bits(int bits) { return bits & (bits - 1) ? bits & -bits : 0; }

// Where an input's `width` bits start, among the words that hold such bits of 32 inputs.
constexpr int position_of(int input, int width) {
  const int before = input / 4 * width;
  return before / 8 * 32 + input % 4 * 8 + before % 8;
}

// Where a file keeps some numbers of a block. Each is put together from parts, the lowest bits first.
struct Stored {
  struct Part {
    int width;
    std::vector<int> positions;

    bool operator==(const Part&) const = default;
  };
  std::vector<Part> parts;
  int times = 1, plus = 0;

  bool operator==(const Stored&) const = default;
};

constexpr int kMostBlockBytes = 2 * kChunk;

struct Encoding {
  Layout layout;
  int size, bytes;  // of a block
  Stored levels;
  std::array<Stored, kFields> fields;

  bool operator==(const Encoding&) const = default;
};

}  // namespace asyncspec
