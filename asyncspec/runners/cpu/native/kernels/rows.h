// Work on one row at a time.

INLINE float sum_of_squares(const float* values, int count) {
  return sum_of(count, [&](int i) {
    const Floats value = load_first(values + i, count - i);
    return value * value;
  });
}

// `normalized` may be the same array as `values`.
void rms_norm(const float* values, const float* weights, int count, float epsilon, float* normalized) {
  const float scale = 1 / std::sqrt(sum_of_squares(values, count) / count + epsilon);
  for (int i = 0; i < count; ++i) normalized[i] = values[i] * scale * weights[i];
}

// The rotary embedding of the first 2 * half dimensions of `count` heads. `rotation` holds the cosines, then the sines.
void apply_rope(float* heads, int count, int head_dim, const float* rotation, int half) {
  for (float* head = heads; head < heads + count * head_dim; head += head_dim) {
    for (int i = 0; i < half; i += kLanes) {
      const int left = half - i;
      const Floats cosine = load_first(rotation + i, left), sine = load_first(rotation + half + i, left);
      const Floats x = load_first(head + i, left), y = load_first(head + half + i, left);
      store_first(head + i, x * cosine - y * sine, left);
      store_first(head + half + i, y * cosine + x * sine, left);
    }
  }
}

template <class T, class Convert>
INLINE void lay_out(const Activations& input, int row, const float* values, Convert convert) {
  const int tile = input.tile_of[row], stride = input.rows_in(tile) * kGroup, groups = input.groups;
  T* target = input.tile<T>(tile) + (row - input.starts[tile]) * kGroup;
  for (int g = 0; g < groups; ++g, target += stride, values += kGroup) {
    UNROLL for (int i = 0; i < kGroup; i += kLanes)
      store(target + i, convert(load(values + i)));
  }
}

// Copies values to these rows of `input`. For int8 weights, they are first transformed by `hadamard` and quantized to
// int16. `values` and `scratch` span whole groups, and may be the same array.
void set_input(Activations& input, const Matrix& matrix, std::span<const int> rows, const float* values,
               float* scratch) {
  if (matrix.dtype == Dtype::levels) return set_pieces(input, matrix, rows, values);
  if (matrix.dtype != Dtype::int8) {
    for (int row : rows) lay_out<float>(input, row, values, [&](Floats value) { return value; });
    return;
  }
  Floats peaks = repeat(1e-30f);
  for (int first = 0, end = input.groups * kGroup; first < end; first += kGroup) {
    Group group;
    UNROLL for (int i = 0; i < kGroup; i += kLanes)
      group[i / kLanes] = load(values + first + i);
    hadamard(group);
    Floats peak = {};
    UNROLL for (int i = 0; i < kGroup; i += kLanes) {
      store(scratch + first + i, group[i / kLanes]);
      peak = max(peak, abs(group[i / kLanes]));
    }
    peaks = max(peaks, peak);
  }
  const float scale = max_lane(peaks) / 32767, inverse = 1 / scale;
  for (int row : rows) {
    input.scales[row] = scale;
    lay_out<int16_t>(input, row, scratch, [=](Floats value) { return round_to_int(value * inverse); });
  }
}
