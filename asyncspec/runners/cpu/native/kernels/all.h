// Included by each file of isa/, inside its namespace and after its vector layer.

#include "vectors.h"
// The rest build on those before them.
#include "pack.h"
#include "rows.h"
#include "product.h"
#include "attention.h"
#include "logits.h"

constexpr Kernels kernels_named(const char* name) {
  return {name,     kTileRows, widen, pack,    unpack,      normalize, rotate, set_input,
          multiply, remember,  attend, exclude, log_sum_exp, largest,   sample};
}
