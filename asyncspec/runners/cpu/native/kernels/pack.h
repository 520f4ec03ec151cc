// Moves one output's weights into and out of a Matrix.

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
INLINE Bfloat16 best_scale(const Group& weights) {
  constexpr uint32_t kTries = 6;
  const float peak = max_of(kGroup, [&](int i) { return abs(weights[i / kLanes]); });
  const uint32_t smallest = (std::bit_cast<uint32_t>(std::max(peak, 1e-30f) / 127) + 0xFFFF) >> 16;
  uint32_t best = smallest;
  float least = kInfinity;
  UNROLL for (uint32_t bits = smallest; bits < smallest + kTries; ++bits) {
    const float scale = to_float(Bfloat16(bits)), inverse = 1 / scale;
    const float error = sum_of(kGroup, [&](int i) {
      const Floats level = fma(weights[i / kLanes], repeat(inverse), repeat(kRounder)) - kRounder;
      const Floats miss = fma(level, repeat(-scale), weights[i / kLanes]);
      return miss * miss;
    });
    best = error < least ? bits : best;
    least = std::min(least, error);
  }
  return Bfloat16(best);
}

void pack_group(PanelGroup<int8_t>& group, int column, const float* weights) {
  Group values;
  std::memcpy(values, weights, sizeof values);
  hadamard(values);
  group.scales[column] = best_scale(values);
  const float inverse = 1 / to_float(group.scales[column]);
  int8_t levels[kGroup];
  UNROLL for (int i = 0; i < kGroup; i += kLanes)
    store(levels + i, round_to_int(values[i / kLanes] * inverse));
  for (int i = 0; i < kGroup; i += 2) std::memcpy(group.weights[i / 2][column], levels + i, 2);
}

template <class T>
void pack_group(PanelGroup<T>& group, int column, const float* weights) {
  T narrow[kGroup];
  for (int i = 0; i < kGroup; i += kLanes) store(narrow + i, load(weights + i));
  for (int i = 0; i < kGroup; ++i) group.weights[i][column] = narrow[i];
}

void unpack_group(const PanelGroup<int8_t>& group, int column, float* weights) {
  const float scale = to_float(group.scales[column]);
  for (int i = 0; i < kGroup; ++i) weights[i] = group.weights[i / 2][column][i % 2] * scale;
  Group values;
  std::memcpy(values, weights, sizeof values);
  hadamard(values);
  std::memcpy(weights, values, sizeof values);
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

// Here and in `unpack`, `weights` spans whole groups.
void pack(const Matrix& matrix, int output, const float* weights) {
  with_weight_type(matrix, [&]<class T>() {
    PanelGroup<T>* panel = panel_of<T>(matrix, output);
    for (int g = 0; g < matrix.groups; ++g) pack_group(panel[g], output % kPanel, weights + g * kGroup);
  });
}

// Applies the matrix's scale.
void unpack(const Matrix& matrix, int output, float* weights) {
  with_weight_type(matrix, [&]<class T>() {
    const PanelGroup<T>* panel = panel_of<T>(matrix, output);
    for (int g = 0; g < matrix.groups; ++g) unpack_group(panel[g], output % kPanel, weights + g * kGroup);
  });
  for (int i = 0; i < matrix.groups * kGroup; i += kLanes) store(weights + i, load(weights + i) * matrix.scale);
}
