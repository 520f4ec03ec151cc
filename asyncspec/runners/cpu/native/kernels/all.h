// Included by each file of isa/, inside its namespace and after its vector layer.

// clang-format off: each builds on those before it.
#include "vectors.h"
#include "pack.h"
#include "rows.h"
#include "product.h"
#include "attention.h"
#include "logits.h"
// clang-format on

constexpr Kernels kernels_named(const char* name) {
  return {name,     kTileRows, widen,  pack,    unpack,      normalize, rotate, set_input,
          multiply, remember,  attend, exclude, log_sum_exp, largest,   sample};
}
