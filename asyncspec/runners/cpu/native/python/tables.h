// Turns the objects of runners/cpu/weights.py into their counterparts.
#pragma once

#include "../packer.h"
#include "attributes.h"

namespace asyncspec {

// The result calls `object`, which must outlive it.
Table to_table(nanobind::handle object);

}  // namespace asyncspec
