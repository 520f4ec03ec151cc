// Moves weights into and out of a Matrix.

constexpr int kPanel = 2 * kLanes;  // outputs

template <class T>
struct PanelGroup {
  T weights[kGroup][kPanel];
};

template <>
struct PanelGroup<int8_t> {
  Bfloat16 scales[kPanel];
  int8_t weights[kGroup / 2][kPanel][2];
};

template <class T>
PanelGroup<T>* panel_of(const Matrix& matrix, int output) {
  return reinterpret_cast<PanelGroup<T>*>(matrix.data) + size_t(output / kPanel) * matrix.groups;
}

// Converts the values to float. Returns whether every one is finite.
bool widen(Dtype dtype, const void* source, int count, float* values) {
  Ints not_finite = {};
  with_float_type(dtype, [&]<class T>() {
    for (int i = 0; i < count; i += kLanes) {
      const Floats wide = load_first(static_cast<const T*>(source) + i, count - i);
      not_finite |= ~(abs(wide) < kInfinity);
      store_first(values + i, wide, count - i);
    }
  });
  return !any(not_finite);
}

float to_float(Bfloat16 value) { return std::bit_cast<float>(uint32_t(value) << 16); }

// Tries the kTries smallest bfloat16 scales at which the largest weight fits in int8, and returns the one with the
// least squared rounding error.
INLINE Floats best_scales(const Columns& weights) {
  constexpr int kTries = 6, kNextBfloat16 = 1 << 16;
  Floats peaks = repeat(1e-30f);
  UNROLL for (const Floats& weight : weights)
    peaks = max(peaks, abs(weight));
  const Ints smallest = (Ints(peaks / 127) + (kNextBfloat16 - 1)) & -kNextBfloat16;
  Floats scales[kTries], inverses[kTries], errors[kTries] = {};
  UNROLL for (int t = 0; t < kTries; ++t)
    scales[t] = Floats(smallest + t * kNextBfloat16), inverses[t] = 1 / scales[t];
  for (const Floats& weight : weights) {
    UNROLL for (int t = 0; t < kTries; ++t) {
      const Floats level = fma(weight, inverses[t], repeat(kRounder)) - kRounder;
      const Floats miss = fma(level, -scales[t], weight);
      errors[t] = fma(miss, miss, errors[t]);
    }
  }
  UNROLL for (int t = 1; t < kTries; ++t) {
    scales[0] = errors[t] < errors[0] ? scales[t] : scales[0];
    errors[0] = min(errors[0], errors[t]);
  }
  return scales[0];
}

void pack_columns(PanelGroup<int8_t>& group, int column, Columns& weights) {
  hadamard_lanes(weights);
  const Floats scales = best_scales(weights), inverses = 1 / scales;
  store(group.scales + column, scales);
  for (int i = 0; i < kGroup; i += 2) {  // as one little-endian number for each pair
    const Ints first = round_to_int(weights[i] * inverses), second = round_to_int(weights[i + 1] * inverses);
    store(reinterpret_cast<int16_t*>(group.weights[i / 2][column]), (first & 0xFF) | second << 8);
  }
}

template <class T>
void pack_columns(PanelGroup<T>& group, int column, Columns& weights) {
  for (int i = 0; i < kGroup; ++i) store(group.weights[i] + column, weights[i]);
}

void unpack_group(const PanelGroup<int8_t>& group, int column, float* weights) {
  const float scale = to_float(group.scales[column]);
  for (int i = 0; i < kGroup; ++i) weights[i] = group.weights[i / 2][column][i % 2] * scale;
  hadamard_in_place(weights);
}

template <class T>
void unpack_group(const PanelGroup<T>& group, int column, float* weights) {
  T narrow[kGroup];
  for (int i = 0; i < kGroup; ++i) narrow[i] = group.weights[i][column];
  for (int i = 0; i < kGroup; i += kLanes) store(weights + i, load(narrow + i));
}

template <class Body>
INLINE void with_weight_type(const Matrix& matrix, Body body) {
  if (matrix.dtype == Dtype::int8) return body.template operator()<int8_t>();
  with_float_type(matrix.dtype, body);
}

// `weights` has a row of whole groups for each output of the block.
void pack(const Matrix& matrix, int block, const float* weights) {
  if (matrix.dtype == Dtype::levels) return round_to_levels(matrix, block, weights);
  with_weight_type(matrix, [&]<class T>() {
    for (int first = 0; first < kBlock; first += kLanes) {
      PanelGroup<T>* panel = panel_of<T>(matrix, block * kBlock + first);
      for (int g = 0; g < matrix.groups; ++g) {
        Columns columns;
        read_columns(matrix, weights, first, g, columns);
        pack_columns(panel[g], first % kPanel, columns);
      }
    }
  });
}

// Applies the matrix's scale. `weights` spans whole groups.
void unpack(const Matrix& matrix, int output, float* weights) {
  if (matrix.dtype == Dtype::levels) {
    unpack_levels(matrix, output, weights);
  } else {
    with_weight_type(matrix, [&]<class T>() {
      const PanelGroup<T>* panel = panel_of<T>(matrix, output);
      for (int g = 0; g < matrix.groups; ++g) unpack_group(panel[g], output % kPanel, weights + g * kGroup);
    });
  }
  for (int i = 0; i < matrix.groups * kGroup; i += kLanes) store(weights + i, load(weights + i) * matrix.scale);
}
