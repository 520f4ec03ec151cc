#include "tables.h"

#include <nanobind/ndarray.h>

#include <map>

namespace nb = nanobind;

namespace asyncspec {
namespace {

using Bytes = nb::ndarray<const uint8_t, nb::c_contig, nb::device::cpu>;

constexpr const char* kFieldNames[kFields] = {"scale", "outer_scale", "zeros", "offset", "outer_offset"};

Dtype to_dtype(nb::handle object) {
  static const std::map<std::string, Dtype> dtypes = {
      {"int8", Dtype::int8}, {"BF16", Dtype::bfloat16}, {"F16", Dtype::float16}, {"F32", Dtype::float32}};
  return nb::isinstance<nb::str>(object) ? dtypes.at(nb::cast<std::string>(object)) : Dtype::levels;
}

Layout to_layout(nb::handle object) {
  static const std::map<std::string, Number> numbers = {{"I8", Number::int8},
                                                        {"half_power", Number::half_power},
                                                        {"F16", Number::float16},
                                                        {"BF16", Number::bfloat16},
                                                        {"F32", Number::float32}};
  Layout layout{get<int>(object, "bits"), get<int>(object, "zero"), get<std::vector<int8_t>>(object, "table")};
  read(object, "rotated", layout.rotated);
  for (int name = 0; name < kFields; ++name) {
    if (nb::object field = object.attr(kFieldNames[name]); !field.is_none()) {
      layout.fields[name] = {numbers.at(get<std::string>(field, "type")), get<int>(field, "span")};
    }
  }
  return layout;
}

Stored to_stored(nb::handle object) {
  Stored stored{{}, get<int>(object, "times"), get<int>(object, "plus")};
  for (nb::handle part : object.attr("parts")) {
    stored.parts.push_back({get<int>(part, "width"), get<std::vector<int>>(part, "positions")});
  }
  return stored;
}

Encoding to_encoding(nb::handle object) {
  Encoding encoding{to_layout(object.attr("layout")), get<int>(object, "size"), get<int>(object, "bytes"),
                    to_stored(object.attr("levels"))};
  for (int name = 0; name < kFields; ++name) {
    if (encoding.layout.has(name)) encoding.fields[name] = to_stored(object.attr(kFieldNames[name]));
  }
  return encoding;
}

}  // namespace

Table to_table(nb::handle object) {
  const nb::object stored = object.attr("stored"), packed = object.attr("packed");
  Form form{.stored = to_dtype(stored), .packed = to_dtype(packed), .order = get<std::vector<int>>(object, "order")};
  if (form.stored == Dtype::levels) form.encoding = to_encoding(stored);
  if (form.packed == Dtype::levels) form.layout = to_layout(packed);
  const auto read_rows = [object](int first, int count, std::span<std::byte> target) {
    nb::gil_scoped_acquire acquire;
    const auto rows = nb::cast<Bytes>(object.attr("read")(first, count));
    if (rows.size() != target.size()) throw std::invalid_argument("These rows have the wrong size.");
    nb::gil_scoped_release release;
    std::memcpy(target.data(), rows.data(), target.size());
  };
  return {get<std::string>(object, "name"), get<int>(object, "rows"), get<int>(object, "columns"), form, read_rows};
}

}  // namespace asyncspec
