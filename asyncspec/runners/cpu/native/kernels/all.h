// Included by each file of isa/, inside its namespace and after its vector operations.

// clang-format off: each builds on those before it.
#include "vectors.h"
#include "columns.h"
#include "levels.h"
#include "pack_levels.h"
#include "pack.h"
#include "rows.h"
#include "product.h"
#include "attention.h"
#include "recurrence.h"
#include "logits.h"
// clang-format on

constexpr Kernels kernels_named(const char* name) {
  return {name,       kTileRows,   widen,      pack,     repack, unpack,          rms_norm,
          apply_rope, set_input,   multiply,   write_kv, attend, gate_by_sigmoid, recur,
          apply_mask, log_sum_exp, top_logits, sample};
}
