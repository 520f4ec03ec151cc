// Vector helpers that are the same for every instruction set.

#define UNROLL _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))  // gives an inner loop all the registers

using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));

constexpr int kCacheLine = 64;
constexpr int kStripe = 16;  // floats in the widest vector
constexpr int kStripeVectors = kStripe / kLanes;

template <class Value>
INLINE Value load_as(const void* source) {
  Value value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

INLINE Floats load(const float* source) { return load_as<Floats>(source); }
INLINE void store(float* target, Floats values) { std::memcpy(target, &values, sizeof values); }

template <std::signed_integral T>
INLINE void store(T* target, Ints values) {
  typedef T Narrow __attribute__((vector_size(kLanes * sizeof(T))));
  const Narrow narrow = __builtin_convertvector(values, Narrow);
  std::memcpy(target, &narrow, sizeof narrow);
}

// Truncates, which is exact for values that came from bfloat16.
INLINE void store(Bfloat16* target, Floats values) { store(reinterpret_cast<int16_t*>(target), Ints(values) >> 16); }

// Loads no more than `count` values, and zeros after them.
template <class T>
INLINE Floats load_first(const T* source, int count) {
  if (count >= kLanes) return load(source);
  T padded[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) padded[lane] = source[lane];
  return load(padded);
}

INLINE void store_first(float* target, Floats values, int count) {
  if (count >= kLanes) return store(target, values);
  for (int lane = 0; lane < count; ++lane) target[lane] = values[lane];
}

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[kStripe] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<Ints>(numbers);
}

INLINE Floats repeat(float value) { return value - Floats{}; }
INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }  // ignores a NaN in b
INLINE Floats min(Floats a, Floats b) { return b < a ? b : a; }
INLINE Floats abs(Floats values) { return Floats(Ints(values) & 0x7FFFFFFF); }

template <int kDistance, int... kLane>
INLINE Floats swap_lanes(Floats values, std::integer_sequence<int, kLane...>) {
  return Floats{values[kLane ^ kDistance]...};
}

// Each lane changes places with the one kDistance away.
template <int kDistance>
INLINE Floats swap_lanes(Floats values) {
  return swap_lanes<kDistance>(values, std::make_integer_sequence<int, kLanes>());
}

template <int kHalf = kLanes / 2>
INLINE float max_lane(Floats values) {
  if constexpr (kHalf) return max_lane<kHalf / 2>(max(values, swap_lanes<kHalf>(values)));
  return values[0];
}

template <int kHalf = kLanes / 2>
INLINE float sum_lanes(Floats values) {
  if constexpr (kHalf) return sum_lanes<kHalf / 2>(values + swap_lanes<kHalf>(values));
  return values[0];
}

// The largest of `term(i)` for i = 0, kLanes, ... below `count`, which is a whole number of vectors.
template <class Term>
INLINE float max_of(int count, Term term) {
  Floats even = repeat(-kInfinity), odd = even;
  int i = 0;
  for (; i + kLanes < count; i += 2 * kLanes) even = max(even, term(i)), odd = max(odd, term(i + kLanes));
  if (i < count) even = max(even, term(i));
  return max_lane(max(even, odd));
}

// The sum of `term(i)` for i = 0, kLanes, ... over whole stripes. The order of the additions is the same for every
// vector width, so the result is too.
template <class Term>
INLINE float sum_of(int count, Term term) {
  Floats sums[kStripeVectors] = {};
  for (int i = 0; i < count; i += kStripe) {
    UNROLL for (int v = 0; v < kStripeVectors; ++v)
      sums[v] += term(i + v * kLanes);
  }
  UNROLL for (int half = kStripeVectors / 2; half; half /= 2) {
    UNROLL for (int v = 0; v < half; ++v)
      sums[v] += sums[v + half];
  }
  return sum_lanes(sums[0]);
}

// Adding this to a float of small magnitude rounds it to an integer, which ends up in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

INLINE Ints round_to_int(Floats values) { return Ints(Words(values + kRounder) - Words(repeat(kRounder))); }

// For x up to 88; exactly 0 below -80. The polynomial is that of the Cephes library's expf.
INLINE Floats exp(Floats x) {
  const Floats shifted = fma(x, repeat(1.44269504f), repeat(kRounder)), twos = shifted - kRounder;
  const Floats rest = fma(twos, repeat(2.12194440e-4f), fma(twos, repeat(-0.693359375f), x));
  Floats power = repeat(1.9875691500e-4f);
  UNROLL for (float factor : {1.3981999507e-3f, 8.3334519073e-3f, 4.1665795894e-2f, 1.6666665459e-1f, 0.5f, 1.f, 1.f}) {
    power = fma(power, rest, repeat(factor));
  }
  return x < -80.f ? Floats{} : Floats(Words(power) + (Words(shifted) << 23));
}

using Group = Floats[kGroup / kLanes];

// The orthonormal Walsh-Hadamard transform, which is its own inverse. Applied to both weights and inputs, it leaves
// their product alone and spreads an outlier over its group, so that both round with less error.
template <int kDistance = 1>
INLINE void hadamard(Group& group) {
  UNROLL for (int v = 0; v < kGroup / kLanes; ++v) {
    if constexpr (kDistance == kGroup) {
      group[v] *= 0.125f;
    } else if constexpr (kDistance < kLanes) {
      const Floats signs = (lane_numbers() & kDistance) != 0 ? repeat(-1) : repeat(1);
      group[v] = fma(group[v], signs, swap_lanes<kDistance>(group[v]));
    } else if (!(v & kDistance / kLanes)) {
      const Floats low = group[v], high = group[v + kDistance / kLanes];
      group[v] = low + high, group[v + kDistance / kLanes] = low - high;
    }
  }
  if constexpr (kDistance < kGroup) hadamard<2 * kDistance>(group);
}

void hadamard_in_place(float* values) {
  Group group;
  std::memcpy(group, values, sizeof group);
  hadamard(group);
  std::memcpy(values, group, sizeof group);
}

// Prefetches into the second-level cache. The address need not be valid.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

// Prefetches for writing. Lines that another core has read are slow to take back one at a time.
INLINE void claim(const void* start, int bytes) {
  for (int i = 0; i < bytes; i += kCacheLine) {
#if defined(__x86_64__)
    asm("prefetchw %0" : : "m"(static_cast<const char*>(start)[i]));
#else
    __builtin_prefetch(static_cast<const char*>(start) + i, 1);
#endif
  }
}

// sums[r][v] += scalars[r][i] * vectors[v][i * stride], for each i below `count` in turn.
template <int kRows, int kVectors, class T, class Fetcher>
INLINE void add_outer_products(Floats (&sums)[kRows][kVectors], const float* const (&scalars)[kRows],
                               const T* const (&vectors)[kVectors], int stride, long count, Fetcher& shared) {
  Fetcher fetcher = shared;  // a copy can stay in registers
  for (long i = 0; i < count; ++i) {
    fetcher.step();
    Floats loaded[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v)
      loaded[v] = load(vectors[v] + i * stride);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats scalar = repeat(scalars[r][i]);
      UNROLL for (int v = 0; v < kVectors; ++v)
        sums[r][v] = fma(scalar, loaded[v], sums[r][v]);
    }
  }
  shared = fetcher;
}

// Calls `body.operator()<count>()`, for a count from 1 to kLimit.
template <int kLimit, class Body>
INLINE void with_constant(int count, Body body) {
  if (count == kLimit) return body.template operator()<kLimit>();
  if constexpr (kLimit > 1) with_constant<kLimit - 1>(count, body);
}

// Calls `body.operator()<T>()` for the floating-point type that `dtype` names.
template <class Body>
INLINE void with_float_type(Dtype dtype, Body body) {
  if (dtype == Dtype::bfloat16) return body.template operator()<Bfloat16>();
  if (dtype == Dtype::float16) return body.template operator()<Float16>();
  body.template operator()<float>();
}
