#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <string>

namespace asyncspec {

template <class T>
void read(nanobind::handle object, const char* name, T& field) {
  if (!nanobind::try_cast(object.attr(name), field)) {
    throw std::invalid_argument(std::string("The runner cannot use this value of ") + name + ".");
  }
}

template <class T>
T get(nanobind::handle object, const char* name) {
  T value;
  read(object, name, value);
  return value;
}

}  // namespace asyncspec
