// Weights with one output in each lane, as they are packed.

// A group of kLanes outputs, with a vector for each input. Packing then needs no work across lanes.
using Columns = Floats[kGroup];

// Transposes a square of kLanes vectors.
template <int kDistance = 1>
INLINE void transpose(Floats* square) {
  const Ints upper = (lane_numbers() & kDistance) != 0;
  UNROLL for (int v = 0; v < kLanes; ++v) {
    if (v & kDistance) continue;
    const Floats low = square[v], high = square[v + kDistance];
    square[v] = upper ? swap_lanes<kDistance>(high) : low;
    square[v + kDistance] = upper ? high : swap_lanes<kDistance>(low);
  }
  if constexpr (2 * kDistance < kLanes) transpose<2 * kDistance>(square);
}

// What `hadamard` does, to each lane. The index of an input has two octal digits, and each pass mixes along one.
INLINE void hadamard_lanes(Columns& columns) {
  UNROLL for (int stride : {1, 8}) {
    for (int other = 0; other < 8; ++other) {
      Floats* const first = columns + other * 8 / stride;
      Floats eight[8];
      UNROLL for (int i = 0; i < 8; ++i)
        eight[i] = first[i * stride];
      UNROLL for (int distance : {1, 2, 4}) {
        UNROLL for (int i = 0; i < 8; ++i) {
          if (i & distance) continue;
          const Floats low = eight[i], high = eight[i + distance];
          eight[i] = low + high, eight[i + distance] = low - high;
        }
      }
      UNROLL for (int i = 0; i < 8; ++i)
        first[i * stride] = stride == 1 ? eight[i] : eight[i] * 0.125f;
    }
  }
}

// Group `g` of the outputs from `first` on. `weights` has a row of whole groups for each output of a block.
INLINE void read_columns(const Matrix& matrix, const float* weights, int first, int g, Columns& columns) {
  for (int i = 0; i < kGroup; i += kLanes) {
    Floats square[kLanes];
    UNROLL for (int v = 0; v < kLanes; ++v)
      square[v] = load(weights + ((first + v) * matrix.groups + g) * kGroup + i);
    transpose(square);
    UNROLL for (int v = 0; v < kLanes; ++v)
      columns[i + v] = square[v];
  }
}
