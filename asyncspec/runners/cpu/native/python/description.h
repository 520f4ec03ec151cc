// Turns the Python description of a model into an Architecture.
#pragma once

#include <nanobind/nanobind.h>

#include <stdexcept>
#include <string>

#include "../architecture.h"
#include "../kernels.h"
#include "../pool.h"

namespace asyncspec {

template <class T>
void read(nanobind::handle object, const char* name, T& field) {
  if (!nanobind::try_cast(object.attr(name), field)) {
    throw std::invalid_argument(std::string("The runner cannot use this value of ") + name + ".");
  }
}

// Needs the GIL, and releases it while it packs a matrix. Calls `on_layer` after each layer.
Architecture pack_architecture(nanobind::handle description, nanobind::handle tensors, bool quantized,
                               const Kernels& kernels, Pool& pool, nanobind::handle on_layer);

}  // namespace asyncspec
