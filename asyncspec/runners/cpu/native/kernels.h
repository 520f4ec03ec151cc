// All the arithmetic, compiled once for each instruction set (isa/) from one source (kernels/).
//
// A result depends on its own row alone: the order of its operations never follows the batch, the tile, the thread or
// the vector width. So every instruction set gives the same bits.
#pragma once

// The kernels' standard headers are included here, before any target pragma. The linker keeps only one copy of each
// inline function, so that copy must not use instructions that some CPUs lack.
#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstring>
#include <limits>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "cache.h"
#include "matrix.h"
#include "plan.h"
#include "states.h"

namespace asyncspec {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kTileQueries = 6;  // attention scores this many at once

struct Kernels {
  const char* name;
  int tile_rows;

  // kernels/pack.h and pack_levels.h
  bool (*widen)(Dtype dtype, const void* source, int count, float* values);
  void (*pack)(const Matrix& matrix, int block, const float* weights);
  bool (*repack)(const Matrix& matrix, int block, const Encoding& encoding, const std::byte* rows);
  void (*unpack)(const Matrix& matrix, int output, float* weights);

  // kernels/rows.h
  void (*rms_norm)(const float* values, const float* weights, int count, float epsilon, float* normalized);
  void (*apply_rope)(float* heads, int count, int head_dim, const float* rotation, int half);
  void (*set_input)(Activations& input, const Matrix& matrix, std::span<const int> rows, const float* values,
                    float* scratch);

  // kernels/product.h
  void (*multiply)(const Product& product, int block, const std::byte* upcoming);

  // kernels/attention.h
  void (*write_kv)(const Attention& attention, int row);
  void (*attend)(const Attention& attention, Queries queries, bool fetched, Queries upcoming, float* scores);

  // kernels/recurrence.h
  void (*gate_by_sigmoid)(float* values, const float* gates, int count);
  void (*recur)(const Recurrence& task, float* scratch);

  // kernels/logits.h
  void (*apply_mask)(float* logits, int count, Mask mask);
  float (*log_sum_exp)(const float* logits, int count);
  void (*top_logits)(const float* logits, int count, int wanted, std::vector<std::pair<int, float>>& found);
  int (*sample)(float* logits, int count, const Sampling& sampling, uint64_t key);
};

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kNeon, kNeonDot;

// The kernels that this CPU can run, fastest first.
std::vector<const Kernels*> runnable_kernels();

}  // namespace asyncspec

#define ASYNCSPEC_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
  ASYNCSPEC_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET ASYNCSPEC_PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) ASYNCSPEC_PRAGMA(GCC push_options) ASYNCSPEC_PRAGMA(GCC target(features))
#define END_TARGET ASYNCSPEC_PRAGMA(GCC pop_options)
#endif
