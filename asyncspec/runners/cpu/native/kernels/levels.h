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
  WordRow* levels() const { return words + unsigned(starts[kFields]) / 32; }

  // Of the outputs in vector `v`. A number has `width` bits.
  void* number(int name, int index, int v, int width) const {
    const unsigned bits = starts[name] * kBlock + (index * kBlock + v * kLanes) * width;
    return reinterpret_cast<std::byte*>(words) + bits / 8;
  }

  const Layout& layout;
  const std::array<int, kFields + 1>& starts;
  WordRow* words;
  const int end;
  int first = 0;  // input
};

// Of a chunk, for each integer sum.
struct Scales {
  BlockRow scales[kChunk / kPiece], offsets[kChunk / kPiece];
};

// What is added to a level, so that the instruction set can multiply it.
INLINE int bias_of(const Matrix& matrix) { return matrix.range == Range::any ? kLevelBias : 0; }

INLINE Floats load_numbers(Number type, const void* source) {
  switch (type) {
    case Number::int8:
      return __builtin_convertvector(load_bytes(static_cast<const int8_t*>(source)), Floats);
    case Number::half_power:
      return Floats(Words(load_bytes(static_cast<const int8_t*>(source))) << 24 >> 1) * 0.5f;
    case Number::float16:
      return load(static_cast<const Float16*>(source));
    case Number::bfloat16:
      return load(static_cast<const Bfloat16*>(source));
    default:
      return load(static_cast<const float*>(source));
  }
}

// Sets `numbers` to those of a field, times `factor(index, v)`.
template <class Factor>
INLINE void read_field(const Chunks& chunk, int name, BlockRow* numbers, Factor factor) {
  const Field field = chunk.layout.fields[name];
  const int count = chunk.layout.span() == kPiece ? kChunk / kPiece : kChunk / 32;
  const int sharing = std::countr_zero(unsigned(std::max(field.span, 32) / 32));  // log2 of the sums to a number
  const std::byte* const first = static_cast<const std::byte*>(chunk.number(name, 0, 0, 0));
  with_constant<5>(int(field.type) + 1, [&]<int kType>() __attribute__((always_inline)) {
    constexpr Field kField{Number(kType - 1)};
    for (int i = 0; i < count; ++i) {
      const std::byte* const row = first + size_t(i >> sharing) * kBlock * kField.width() / 8;
      UNROLL for (int v = 0; v < kBlockVectors; ++v)
        numbers[i][v] = load_numbers(kField.type, row + v * kLanes * kField.width() / 8) * factor(i, v);
    }
  });
}

// An outer field has one number for the chunk.
INLINE void read_nested(const Chunks& chunk, int inner, int outer, BlockRow* numbers) {
  const Field field = chunk.layout.fields[outer];
  BlockRow factors;
  UNROLL for (int v = 0; v < kBlockVectors; ++v)
    factors[v] = field.span ? load_numbers(field.type, chunk.number(outer, 0, v, field.width())) : repeat(1);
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

// Four levels of six bits. Sixteen take three words, and the first twelve are the low bits of their bytes. The two high
// bits of each byte are chosen so that this mix of the words gives the last four, which takes fewer masks.
INLINE Words six_bits(const WordRow* words, int first, int v) {
  const WordRow* const three = words + first / 16 * 3;
  const int quad = first % 16 / 4;
  return (quad < 3 ? three[quad][v] : three[0][v] >> 6 ^ three[1][v] >> 4 ^ three[2][v] >> 2) & 0x3F3F3F3F;
}

// Unpacks the levels of a layout.
template <int kCodeBits, Range kLevelRange, bool kHasTable = false>
struct Unpacker {
  static constexpr int kBits = kCodeBits, kHigh = high_bits(kBits), kLow = kBits - kHigh;
  static constexpr Range kRange = kLevelRange;

  INLINE explicit Unpacker(const Matrix& matrix) {
    if (kHasTable) table = repeat_table(matrix.layout.table.data()) ^ int(bias_of(matrix) * 0x01010101u);
  }

  // The biased levels of inputs `first` to `first + 3`, of the 32 that start at `words`.
  INLINE Ints quad(const WordRow* words, int first, int v) const {
    if constexpr (kBits == 6) return Ints(six_bits(words, first, v));
    Words codes = four_levels<kLow>(words, first, v);
    if constexpr (kHigh) codes |= four_levels<kHigh, kLow>(words + kLow, first, v);
    if constexpr (kBits == 8) codes ^= kLevelBias * 0x01010101u;
    return kHasTable ? look_up(table, Ints(codes)) : Ints(codes);
  }

  Ints table = {};
};

INLINE bool has_narrow_sums(const Matrix& matrix) { return kRangesDiffer && matrix.range == Range::narrow; }

// Calls `body.operator()<Unpacker>()`.
template <class Body>
INLINE void with_unpacker(const Matrix& matrix, Body body) {
  constexpr Range kNarrow = kRangesDiffer ? Range::narrow : Range::any;
  constexpr Range kPositive = kRangesDiffer ? Range::positive : Range::any;
  const Layout& layout = matrix.layout;
  if (!layout.table.empty()) {
    if (has_narrow_sums(matrix)) return body.template operator()<Unpacker<4, kNarrow, true>>();
    return body.template operator()<Unpacker<4, Range::any, true>>();
  }
  if (layout.bits == 8) return body.template operator()<Unpacker<8, Range::any>>();
  with_constant<5>(layout.bits - 1, [&]<int kMore>() {
    if (has_narrow_sums(matrix)) return body.template operator()<Unpacker<kMore + 1, kNarrow>>();
    body.template operator()<Unpacker<kMore + 1, (kMore < 4 ? kNarrow : kPositive)>>();
  });
}

// For each 32 inputs of two vectors: one for each cache line of their levels, and enough for their scales.
constexpr int prefetches(int bits) { return divide_up((bits + 1) * kLanes, 8); }

// Adds the chunk's products to each row's results. `inputs` are those of its first group.
template <int kRows, class Unpacker>
NOINLINE void multiply_levels(const Chunks& chunk, const Unpacker unpacker, const Scales& numbers, const Piece* inputs,
                              BlockPrefetcher& shared, BlockRow* results) {
  constexpr int kPieces = kGroup / kPiece, kPrefetches = prefetches(Unpacker::kBits);
  constexpr Range kRange = Unpacker::kRange;
  // Where the sums leave no register to spare, GCC allots them better in a loop that takes a word of nibbles a turn.
  constexpr int kTurns = kRange == Range::narrow && Unpacker::kBits == 4 && kLanes == 8 && kRows > 4 ? 4 : 1;
  constexpr int kQuads = 8 / kTurns;
  const auto piece = [=](size_t index) { return inputs + index / kPieces * kPieces * kRows + index % kPieces; };
  const size_t pieces = unsigned(chunk.inputs()) / kPiece, span_pieces = chunk.layout.span() == kPiece ? 1 : 2;
  const bool has_offsets = chunk.layout.has_offsets();
  const WordRow* const levels = chunk.levels();
  BlockPrefetcher fetcher = shared;  // a copy can stay in registers

  for (long v = 0; v < kBlockVectors; v += 2) {
    Floats totals[kRows][2];
    UNROLL for (int r = 0; r < kRows; ++r)
      totals[r][0] = results[r][v], totals[r][1] = results[r][v + 1];

    const Floats* offsets = numbers.offsets[0] + v;
    for (size_t p = 0; has_offsets && p < pieces; p += span_pieces, offsets += kBlockVectors) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int side = 0; side < 2; ++side)
          totals[r][side] = fma(offsets[side], repeat(piece(p)[r * kPieces].sum), totals[r][side]);
      }
    }

    const WordRow* words = reinterpret_cast<const WordRow*>(*levels + v);
    const Floats* scales = numbers.scales[0] + v;
    for (size_t p = 0; p < pieces; p += 2, words += Unpacker::kBits) {
      const Piece* const row = piece(p);
      const Piece* span = row;
      Ints sums[kRows][2];
      const auto begin = [&]() __attribute__((always_inline)) {
        UNROLL for (int r = 0; r < kRows; ++r)
          sums[r][0] = sums[r][1] = repeat_quad(span[r * kPieces].start);
      };
      const auto end = [&]() __attribute__((always_inline)) {
        UNROLL for (int r = 0; r < kRows; ++r) {
          UNROLL for (int side = 0; side < 2; ++side) {
            const Floats products = __builtin_convertvector(end_quads<kRange>(sums[r][side]), Floats);
            totals[r][side] = fma(products, scales[side] * span[r * kPieces].scale, totals[r][side]);
          }
        }
        scales += kBlockVectors;
      };
      begin();
      UNROLL for (int i = 0; i < kPrefetches % kTurns; ++i)
        fetcher.step();
      _Pragma("GCC unroll 1") for (size_t turn = 0; turn < kTurns; ++turn) {
        const size_t first = turn * kQuads;
        const int8_t* const values = row[first / 4].values + first % 4 * 4;
        UNROLL for (int q = 0; q < kQuads; ++q) {
          if (q % 2 == 0 && first + q == 4 && span_pieces == 1) end(), ++span, begin();
          UNROLL for (int i = 0; i < kPrefetches / kTurns; ++i)
            if (i % kQuads == q) fetcher.step();
          const Ints left = unpacker.quad(words + turn, 4 * q, 0), right = unpacker.quad(words + turn, 4 * q, 1);
          UNROLL for (int r = 0; r < kRows; ++r) {
            const Ints quad = repeat_quad(load_as<int32_t>(values + (r * kPieces + q / 4) * sizeof(Piece) + q % 4 * 4));
            sums[r][0] = add_quads<kRange>(sums[r][0], left, quad);
            sums[r][1] = add_quads<kRange>(sums[r][1], right, quad);
          }
        }
      }
      end();
    }

    UNROLL for (int r = 0; r < kRows; ++r)
      results[r][v] = totals[r][0], results[r][v + 1] = totals[r][1];
  }
  shared.address = fetcher.address;
}

// Fills `results` with the rows of these tiles.
void multiply_levels(const Activations& input, Tiles tiles, const Matrix& matrix, int block, BlockPrefetcher& fetcher,
                     BlockRow* results) {
  const int first_row = input.starts[tiles.first], end = tiles.first + tiles.count;
  std::memset(results, 0, (input.starts[end] - first_row) * sizeof(BlockRow));
  with_unpacker(matrix, [&]<class Unpacker>() {
    const Unpacker unpacker(matrix);
    Scales scales;
    for (Chunks chunk(matrix, block); !chunk.done(); chunk.advance()) {
      read_scales(chunk, scales);
      for (int tile = tiles.first; tile < end; ++tile) {
        const int rows = input.rows_in(tile);
        const Piece* inputs = input.tile<Piece, kPiece>(tile) + chunk.first / kPiece * rows;
        BlockRow* target = results + (input.starts[tile] - first_row);
        with_constant<kLevelRows>(
            rows, [&]<int kRows>() { multiply_levels<kRows>(chunk, unpacker, scales, inputs, fetcher, target); });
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
INLINE void round_span(const Floats* values, int zero, bool narrow, Piece* pieces) {
  Floats peaks = repeat(1e-30f), sums = {};
  UNROLL for (int v = 0; v < kSpan / kLanes; ++v)
    peaks = max(peaks, abs(values[v]));
  const float peak = max_lane(peaks), inverse = 127 / peak, scale = peak * (1.f / 127);
  UNROLL for (int i = 0; i < kSpan; i += kLanes) {
    const Floats scaled = values[i / kLanes] * inverse;
    store_bytes(pieces[i / kPiece].values + i % kPiece, round_to_int(scaled));
    sums += scaled + kRounder - kRounder;
  }
  // These are sums of small whole numbers, and so exact in any order.
  const float sum = sum_lanes(sums), upper = narrow ? sum_lanes((lane_numbers() & 2) != 0 ? sums : Floats{}) : 0;
  const Ints starts = round_to_int(Floats{sum - upper, upper} * float(-zero));
  pieces->scale = scale, pieces->sum = scale * sum;
  pieces->start = narrow ? uint16_t(starts[0]) | uint32_t(starts[1]) << 16 : starts[0];
}

void set_pieces(const Activations& input, const Matrix& matrix, std::span<const int> rows, const float* values) {
  constexpr int kPieces = kGroup / kPiece, kAhead = 8;
  const auto pieces_of = [&](int row, int g) {
    const int tile = input.tile_of[row];
    return input.tile<Piece, kPiece>(tile) + (g * input.rows_in(tile) + row - input.starts[tile]) * kPieces;
  };
  const Layout& layout = matrix.layout;
  const int zero = layout.zero + bias_of(matrix);
  for (int g = 0; g < input.groups; ++g, values += kGroup) {
    Group group;
    std::memcpy(group, values, sizeof group);
    if (layout.rotated) hadamard(group);
    Piece* pieces = pieces_of(rows[0], g);
    if (g + kAhead < input.groups) claim(pieces_of(rows[0], g + kAhead), kPieces * sizeof(Piece));
    with_constant<2>(layout.span() / kPiece, [&]<int kCount>() {
      UNROLL for (int p = 0; p < kPieces; p += kCount)
        round_span<kCount * kPiece>(group + p * kPiece / kLanes, zero, has_narrow_sums(matrix), pieces + p);
    });
    for (int row : rows.subspan(1)) std::copy_n(pieces, kPieces, pieces_of(row, g));
  }
}
