// Products with levels. The scales of a chunk are widened once for all rows. Its levels are unpacked in registers, once
// for each tile: that shares the time of the products, and is faster than storing them and loading them again.

constexpr int kBlockVectors = kBlock / kLanes;

using BlockRow = Floats[kBlockVectors];
using WordRow = Words[kBlockVectors];  // one word of each output of a block

// Prefetches the next block a little at a time while this one is multiplied, so that memory and arithmetic overlap.
struct BlockPrefetcher {
  INLINE void step() {
    prefetch(address);
    address += stride;
  }

  uintptr_t address;
  size_t stride;
};

// A block's chunks, in turn.
struct Chunks {
  Chunks(const Matrix& matrix, int block)
      : layout(matrix.layout),
        starts(matrix.starts),
        words(reinterpret_cast<WordRow*>(matrix.block(block))),
        end(matrix.groups * kGroup) {}

  bool done() const { return first >= end; }
  int inputs() const { return std::min(kChunk, end - first); }
  void advance() { first += kChunk, words += starts[kFields] / 32 + kChunk / 32 * layout.bits; }

  const Layout& layout;
  const std::array<int, kFields + 1>& starts;
  WordRow* words;
  const int end;
  int first = 0;  // input
};

// Of a chunk, for each span of the scale.
struct Scales {
  BlockRow scales[kChunk / kPiece], offsets[kChunk / kPiece];
};

// What is added to a level, so that the instruction set can multiply it.
INLINE int bias_of(const Layout& layout) { return layout.range() == Range::any ? kLevelBias : 0; }

// The number that starts at bit `first` of each lane. A float16 that is not finite comes out at 65536 or more.
INLINE Floats to_floats(Number type, Words word, int first = 0) {
  const Words bits = word >> first;
  switch (type) {
    case Number::int8:
      return __builtin_convertvector(Ints(word << (24 - first)) >> 24, Floats);
    case Number::half_power:
      return Floats(bits << 24 >> 1) * 0.5f;
    case Number::float16: {
      const Ints magnitude = Ints(bits & 0x7FFF);
      const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
      return Floats((magnitude < 0x400 ? subnormal : (magnitude << 13) + (112 << 23)) | Ints(bits >> 15 << 31));
    }
    case Number::bfloat16:
      return Floats(bits << 16);
    default:
      return Floats(bits);
  }
}

// Sets `numbers` to those of a field, times `factor(index, v)`. It may set a few more.
template <class Factor>
INLINE void read_field(const Chunks& chunk, int name, BlockRow* numbers, Factor factor) {
  const Field field = chunk.layout.fields[name];
  const int count = kChunk >> std::countr_zero(unsigned(field.span)), skipped = chunk.starts[name] & 31;
  const WordRow* words = chunk.words + (chunk.starts[name] >> 5);
  with_constant<5>(int(field.type) + 1, [&]<int kType>() __attribute__((always_inline)) {
    constexpr Field kField{Number(kType - 1)};
    constexpr int kInWord = 32 / kField.width();
    for (int first = 0; first < count; first += kInWord, ++words) {
      UNROLL for (int v = 0; v < kBlockVectors; ++v) {
        const Words word = (*words)[v] >> skipped;
        UNROLL for (int i = 0; i < kInWord; ++i)
          numbers[first + i][v] = to_floats(kField.type, word, i * kField.width()) * factor(first + i, v);
      }
    }
  });
}

// An outer field has one number for the chunk.
INLINE void read_nested(const Chunks& chunk, int inner, int outer, BlockRow* numbers) {
  const Field field = chunk.layout.fields[outer];
  const int position = chunk.starts[outer];
  BlockRow factors;
  UNROLL for (int v = 0; v < kBlockVectors; ++v) {
    factors[v] = field.span ? to_floats(field.type, chunk.words[position >> 5][v], position & 31) : repeat(1);
  }
  read_field(chunk, inner, numbers, [&](int, int v) { return factors[v]; });
}

NOINLINE void read_scales(const Chunks& chunk, Scales& out) {
  read_nested(chunk, kScale, kOuterScale, out.scales);
  if (chunk.layout.has(kOffset)) read_nested(chunk, kOffset, kOuterOffset, out.offsets);
  if (chunk.layout.has(kZeros)) read_field(chunk, kZeros, out.offsets, [&](int i, int v) { return -out.scales[i][v]; });
}

// kWidth bits of each of the four levels from input `first` on, moved up by kShift.
template <int kWidth, int kShift = 0>
INLINE Words four_levels(const WordRow* words, int first, int v) {
  const int position = position_of(first, kWidth), down = position % 32 - kShift;
  const Words word = words[position / 32][v];
  return (down < 0 ? word << -down : word >> down) & (((1u << kWidth) - 1) << kShift) * 0x01010101;
}

// Unpacks the levels of a layout.
template <int kCodeBits, Range kLevelRange, bool kHasTable = false>
struct Unpacker {
  static constexpr int kBits = kCodeBits, kHigh = high_bits(kBits), kLow = kBits - kHigh;
  static constexpr Range kRange = kRangesDiffer ? kLevelRange : Range::any;

  INLINE explicit Unpacker(const Layout& layout) {
    if (kHasTable) table = repeat_table(layout.table.data()) ^ int(bias_of(layout) * 0x01010101u);
  }

  // The biased levels of inputs `first` to `first + 3`, of the 32 that start at `words`.
  INLINE Ints quad(const WordRow* words, int first, int v) const {
    Words codes = four_levels<kLow>(words, first, v);
    if constexpr (kHigh) codes |= four_levels<kHigh, kLow>(words + kLow, first, v);
    if constexpr (kBits == 8) codes ^= kLevelBias * 0x01010101u;
    return kHasTable ? look_up(table, Ints(codes)) : Ints(codes);
  }

  Ints table = {};
};

// Calls `body.operator()<Unpacker>()`.
template <class Body>
INLINE void with_unpacker(const Layout& layout, Body body) {
  if (!layout.table.empty()) {
    if constexpr (kRangesDiffer) {
      if (layout.range() == Range::positive) return body.template operator()<Unpacker<4, Range::positive, true>>();
    }
    return body.template operator()<Unpacker<4, Range::any, true>>();
  }
  if (layout.bits == 8) return body.template operator()<Unpacker<8, Range::any>>();
  with_constant<5>(layout.bits - 1, [&]<int kMore>() {
    body.template operator()<Unpacker<kMore + 1, (kMore < 4 ? Range::nibble : Range::positive)>>();
  });
}

// For each 32 inputs of two vectors: one for each cache line of their levels, and enough for their scales.
constexpr int prefetches(int bits) { return divide_up((bits + 1) * kLanes, 8); }

// Adds the chunk's products to vectors `v` and `v + 1` of each row's results. `inputs` are those of its first group.
template <int kRows, class Unpacker>
NOINLINE void multiply_levels(const Chunks& chunk, const Scales& numbers, const Piece* inputs, BlockPrefetcher& shared,
                              BlockRow* results, int v) {
  constexpr int kPieces = kGroup / kPiece, kPrefetches = prefetches(Unpacker::kBits);
  constexpr Range kRange = Unpacker::kRange;
  const auto piece = [=](unsigned index) { return inputs + index / kPieces * kPieces * kRows + index % kPieces; };
  const int pieces = chunk.inputs() / kPiece, span_pieces = chunk.layout.span() / kPiece;
  const int sharing =
      std::countr_zero(unsigned(chunk.layout.fields[kScale].span / kPiece));  // log2 of pieces to a scale
  const Unpacker unpacker(chunk.layout);
  BlockPrefetcher fetcher = shared;  // a copy can stay in registers
  Floats totals[kRows][2];
  UNROLL for (int r = 0; r < kRows; ++r)
    totals[r][0] = results[r][v], totals[r][1] = results[r][v + 1];

  if (chunk.layout.has_offsets()) {
    for (int p = 0; p < pieces; p += span_pieces) {
      const Floats* const offsets = numbers.offsets[p >> sharing] + v;
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int side = 0; side < 2; ++side)
          totals[r][side] = fma(offsets[side], repeat(piece(p)[r * kPieces].sum), totals[r][side]);
      }
    }
  }

  const WordRow* words = chunk.words + chunk.starts[kFields] / 32;
  for (int p = 0; p < pieces; p += 2, words += Unpacker::kBits) {
    const Piece* const row = piece(p);
    Ints sums[kRows][2];
    const auto begin = [&](int first) __attribute__((always_inline)) {
      UNROLL for (int r = 0; r < kRows; ++r)
        sums[r][0] = sums[r][1] = begin_quads<kRange>(row[r * kPieces + first].start);
    };
    const auto end = [&](int first) __attribute__((always_inline)) {
      const Floats* const scales = numbers.scales[(p + first) >> sharing] + v;
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Piece& input = row[r * kPieces + first];
        UNROLL for (int side = 0; side < 2; ++side) {
          const Floats products = __builtin_convertvector(end_quads<kRange>(sums[r][side], input.start), Floats);
          totals[r][side] = fma(products, scales[side] * input.scale, totals[r][side]);
        }
      }
    };
    begin(0);
    UNROLL for (int q = 0; q < 8; ++q) {
      if (q == 4 && span_pieces == 1) end(0), begin(1);
      UNROLL for (int i = 0; i < kPrefetches; ++i)
        if (i % 8 == q) fetcher.step();
      const Ints left = unpacker.quad(words, 4 * q, v), right = unpacker.quad(words, 4 * q, v + 1);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints quad = repeat_quad(load_as<int32_t>(row[r * kPieces + q / 4].values + q % 4 * 4));
        sums[r][0] = add_quads<kRange>(sums[r][0], left, quad);
        sums[r][1] = add_quads<kRange>(sums[r][1], right, quad);
      }
    }
    end(2 - span_pieces);
  }

  UNROLL for (int r = 0; r < kRows; ++r)
    results[r][v] = totals[r][0], results[r][v + 1] = totals[r][1];
  shared = fetcher;
}

// Fills `results` with the rows of these tiles.
void multiply_levels(const Activations& input, Tiles tiles, const Matrix& matrix, int block, BlockPrefetcher& fetcher,
                     BlockRow* results) {
  const int first_row = input.starts[tiles.first], end = tiles.first + tiles.count;
  std::memset(results, 0, (input.starts[end] - first_row) * sizeof(BlockRow));
  with_unpacker(matrix.layout, [&]<class Unpacker>() {
    Scales scales;
    for (Chunks chunk(matrix, block); !chunk.done(); chunk.advance()) {
      read_scales(chunk, scales);
      for (int tile = tiles.first; tile < end; ++tile) {
        const int rows = input.rows_in(tile);
        const Piece* inputs = input.tile<Piece, kPiece>(tile) + chunk.first / kPiece * rows;
        BlockRow* target = results + (input.starts[tile] - first_row);
        with_constant<kLevelRows>(rows, [&]<int kRows>() {
          for (int v = 0; v < kBlockVectors; v += 2)
            multiply_levels<kRows, Unpacker>(chunk, scales, inputs, fetcher, target, v);
        });
      }
    }
  });
}

// How often the function above steps its prefetcher for a tile.
INLINE size_t prefetch_steps(const Matrix& matrix) {
  return size_t(matrix.groups) * (kGroup / 32) * (kBlockVectors / 2) * prefetches(matrix.layout.bits);
}

// Rounds kSpan values to int8, with a scale of their own.
template <int kSpan>
INLINE void round_span(const Floats* values, int zero, Piece* pieces) {
  Floats peaks = repeat(1e-30f), sums = {};
  UNROLL for (int v = 0; v < kSpan / kLanes; ++v)
    peaks = max(peaks, abs(values[v]));
  const float peak = max_lane(peaks), inverse = 127 / peak, scale = peak * (1.f / 127);
  UNROLL for (int i = 0; i < kSpan; i += kLanes) {
    const Floats scaled = values[i / kLanes] * inverse;
    store_bytes(pieces[i / kPiece].values + i % kPiece, round_to_int(scaled));
    sums += scaled + kRounder - kRounder;
  }
  const float sum = sum_lanes(sums);  // of small whole numbers, and so exact in any order
  pieces->scale = scale, pieces->sum = scale * sum, pieces->start = round_to_int(repeat(sum * -zero))[0];
}

void set_pieces(const Activations& input, const Layout& layout, std::span<const int> rows, const float* values) {
  constexpr int kPieces = kGroup / kPiece, kAhead = 8;
  const auto pieces_of = [&](int row, int g) {
    const int tile = input.tile_of[row];
    return input.tile<Piece, kPiece>(tile) + (g * input.rows_in(tile) + row - input.starts[tile]) * kPieces;
  };
  const int zero = layout.zero + bias_of(layout);
  for (int g = 0; g < input.groups; ++g, values += kGroup) {
    Group group;
    std::memcpy(group, values, sizeof group);
    if (layout.rotated) hadamard(group);
    Piece* pieces = pieces_of(rows[0], g);
    if (g + kAhead < input.groups) claim(pieces_of(rows[0], g + kAhead), kPieces * sizeof(Piece));
    with_constant<2>(layout.span() / kPiece, [&]<int kCount>() {
      UNROLL for (int p = 0; p < kPieces; p += kCount)
        round_span<kCount * kPiece>(group + p * kPiece / kLanes, zero, pieces + p);
    });
    for (int row : rows.subspan(1)) std::copy_n(pieces, kPieces, pieces_of(row, g));
  }
}
