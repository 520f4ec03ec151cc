// Turns the Python description of a model into an Architecture.
#pragma once

#include "../architecture.h"
#include "../packer.h"
#include "attributes.h"

namespace asyncspec {

// Needs the GIL, and releases it while it packs a matrix. Calls `on_layer` after each layer.
Architecture pack_architecture(nanobind::handle description, nanobind::handle weights, bool fills,
                               const Kernels& kernels, Pool& pool, nanobind::handle on_layer);

}  // namespace asyncspec
