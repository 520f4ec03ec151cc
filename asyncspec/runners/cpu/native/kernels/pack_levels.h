// Moves weights into and out of a Matrix of levels. A vector has one output in each lane.

// Writes to the outputs in vector `v` of a chunk, which must start as zeros.
struct ChunkWriter {
  // `position` counts from the start of the levels.
  INLINE void put(int position, int width, Words bits) const {
    chunk.levels()[position / 32][v] |= (bits & ~0u >> (32 - width)) << position % 32;
  }

  // Returns the numbers as they will be read.
  INLINE Floats put_number(int name, int input, Words bits) const {
    const Field& field = chunk.layout.fields[name];
    void* const target = chunk.number(name, input / field.span, v, field.width());
    if (field.width() == 8) store(static_cast<int8_t*>(target), Ints(bits));
    if (field.width() == 16) store(static_cast<int16_t*>(target), Ints(bits));
    if (field.width() == 32) store(static_cast<int32_t*>(target), Ints(bits));
    return load_numbers(field.type, target);
  }

  // The inputs must come in order.
  INLINE void put_level(int input, Words level) const {
    const int bits = chunk.layout.bits, high = high_bits(bits), low = bits - high;
    if (bits == 6) return put_six_bits(input, level);
    const int start = input / 32 * 32 * bits;
    put(start + position_of(input % 32, low), low, level);
    if (high) put(start + 32 * low + position_of(input % 32, high), high, level >> low);
  }

  INLINE void put_six_bits(int input, Words level) const {
    const int quad = input % 16 / 4, byte = input % 4 * 8, start = input / 16 * 3 * 32 + byte;
    if (quad < 3) return put(start + quad * 32, 6, level);
    const Words missing = level ^ six_bits(chunk.levels(), input, v) >> byte;
    for (int word = 0; word < 3; ++word) put(start + word * 32 + 6, 2, missing >> 2 * word);
  }

  const Chunks& chunk;
  int v;
};

INLINE Words gather(const Stored& stored, int index, const Words* block) {
  Words number = {};
  int done = 0;
  for (const auto& [width, positions] : stored.parts) {
    number |= (block[positions[index] / 32] >> positions[index] % 32 & ~0u >> (32 - width)) << done;
    done += width;
  }
  return (stored.times < 0 ? -number : number) + stored.plus;
}

// `rows` are the block's outputs as a file has them, and a few more bytes. Returns whether every scale is finite.
bool repack(const Matrix& matrix, int block, const Encoding& encoding, const std::byte* rows) {
  const size_t row_bytes = size_t(matrix.inputs / encoding.size) * encoding.bytes;
  std::memset(matrix.block(block), 0, matrix.block_bytes);
  Ints not_finite = {};
  for (Chunks chunk(matrix, block); !chunk.done(); chunk.advance()) {
    for (int first = 0; first < std::min(kChunk, matrix.inputs - chunk.first); first += encoding.size) {
      for (int v = 0; v < kBlockVectors; ++v) {
        const std::byte* source =
            rows + v * kLanes * row_bytes + (chunk.first + first) / encoding.size * encoding.bytes;
        Words words[kMostBlockBytes / 4];
        for (int w = 0; 4 * w < encoding.bytes; ++w) {
          uint32_t lanes[kLanes];
          for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = load_as<uint32_t>(source + lane * row_bytes + 4 * w);
          words[w] = load_as<Words>(lanes);
        }
        const ChunkWriter writer{chunk, v};
        for (int i = 0; i < encoding.size; ++i) writer.put_level(first + i, gather(encoding.levels, i, words));
        for (int name = 0; name < kFields; ++name) {
          const int span = chunk.layout.fields[name].span;
          for (int i = 0; span && i < encoding.size / span; ++i) {
            const Words number = gather(encoding.fields[name], i, words);
            not_finite |= ~(abs(writer.put_number(name, first + i * span, number)) < kInfinity);
          }
        }
      }
    }
  }
  return !any(not_finite);
}

// The nearest level, less the layout's zero, which is half of the levels.
INLINE Floats nearest_level(Floats weight, Floats inverse, float zero) {
  return min(max(fma(weight, inverse, repeat(kRounder)) - kRounder, repeat(-zero)), repeat(zero - 1));
}

// There is one more level below zero than above, so the scale's sign puts the largest weight there. This tries several
// places for that weight, fits a scale to the levels that each gives, and returns the one with the least squared error.
Floats best_signed_scales(const Floats* weights, int count, float zero) {
  constexpr int kRounds = 4, kTries = 4;
  Floats peaks = repeat(1e-15f), best = {}, best_scores = {};
  for (int i = 0; i < count; ++i) peaks = abs(weights[i]) > abs(peaks) ? weights[i] : peaks;
  const Floats lowest = -1 / peaks;
  const float first = zero - 1 - zero / 16, step = (1.75f + zero / 12) / (kRounds * kTries - 1);
  for (int round = 0; round < kRounds; ++round) {
    Floats inverses[kTries], products[kTries] = {}, squares[kTries] = {};
    UNROLL for (int t = 0; t < kTries; ++t)
      inverses[t] = lowest * (first + step * (round * kTries + t));
    for (int i = 0; i < count; ++i) {
      UNROLL for (int t = 0; t < kTries; ++t) {
        const Floats level = nearest_level(weights[i], inverses[t], zero);
        products[t] = fma(level, weights[i], products[t]), squares[t] = fma(level, level, squares[t]);
      }
    }
    UNROLL for (int t = 0; t < kTries; ++t) {
      const Floats scales = products[t] / max(squares[t], repeat(1)), scores = scales * products[t];
      best = scores > best_scores ? scales : best;
      best_scores = max(best_scores, scores);
    }
  }
  return best;
}

// Rounds a chunk of weights, for a layout with an int8 scale and a float32 outer scale.
void round_chunk(const ChunkWriter& writer, const Floats* weights) {
  const Layout& layout = writer.chunk.layout;
  const int span = layout.fields[kScale].span, inputs = writer.chunk.inputs();
  Floats scales[kChunk / kPiece], outer = repeat(1e-30f);
  for (int first = 0; first < inputs; first += span) {
    scales[first / span] = best_signed_scales(weights + first, span, layout.zero);
    outer = max(outer, abs(scales[first / span]) / 127);
  }
  writer.put_number(kOuterScale, 0, Words(outer));
  for (int first = 0; first < inputs; first += span) {
    const Ints inner = round_to_int(scales[first / span] / outer);
    const Floats inverse = inner == 0 ? Floats{} : 1 / (__builtin_convertvector(inner, Floats) * outer);
    writer.put_number(kScale, first, Words(inner));
    for (int i = first; i < first + span; ++i) {
      writer.put_level(i, Words(round_to_int(nearest_level(weights[i], inverse, layout.zero)) + layout.zero));
    }
  }
}

// `weights` has a row of whole groups for each output of the block.
void round_to_levels(const Matrix& matrix, int block, const float* weights) {
  std::memset(matrix.block(block), 0, matrix.block_bytes);
  for (Chunks chunk(matrix, block); !chunk.done(); chunk.advance()) {
    for (int v = 0; v < kBlockVectors; ++v) {
      Columns columns[kChunk / kGroup];
      for (int g = 0; g < chunk.inputs() / kGroup; ++g) {
        read_columns(matrix, weights, v * kLanes, chunk.first / kGroup + g, columns[g]);
        if (matrix.layout.rotated) hadamard_lanes(columns[g]);
      }
      round_chunk({chunk, v}, reinterpret_cast<const Floats*>(columns));
    }
  }
}

void unpack_levels(const Matrix& matrix, int output, float* weights) {
  const Layout& layout = matrix.layout;
  const int v = output % kBlock / kLanes, lane = output % kLanes, bias = bias_of(matrix), span = layout.span();
  with_unpacker(matrix, [&]<class Unpacker>() {
    const Unpacker unpacker(matrix);
    Scales numbers;
    for (Chunks chunk(matrix, output / kBlock); !chunk.done(); chunk.advance()) {
      read_scales(chunk, numbers);
      for (int i = 0; i < chunk.inputs(); ++i) {
        const Ints quad = unpacker.quad(chunk.levels() + i / 32 * layout.bits, i % 32 / 4 * 4, v);
        const int level = int8_t(quad[lane] >> i % 4 * 8 ^ bias);
        const float offset = layout.has_offsets() ? numbers.offsets[i / span][v][lane] : 0;
        weights[chunk.first + i] = numbers.scales[i / span][v][lane] * (level - layout.zero) + offset;
      }
    }
  });
  for (int g = 0; layout.rotated && g < matrix.groups; ++g) hadamard_in_place(weights + g * kGroup);
}
