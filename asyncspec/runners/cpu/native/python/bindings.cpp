// The Python module; see _native.pyi. Arguments are copied while the GIL is held, and the work is done without it.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "../runner.h"
#include "description.h"

namespace nb = nanobind;

namespace asyncspec {
namespace {

using MaskArray = nb::ndarray<const uint32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

Sampling to_sampling(nb::handle object) {
  Sampling sampling;
  read(object, "temperature", sampling.temperature);
  read(object, "top_k", sampling.top_k);
  read(object, "top_p", sampling.top_p);
  read(object, "min_p", sampling.min_p);
  read(object, "presence_penalty", sampling.presence_penalty);
  read(object, "frequency_penalty", sampling.frequency_penalty);
  read(object, "repetition_penalty", sampling.repetition_penalty);
  read(object, "logit_bias", sampling.logit_bias);
  read(object, "logprobs", sampling.logprobs);
  read(object, "logprob_tokens", sampling.logprob_tokens);
  return sampling;
}

StateUse to_state_use(nb::handle object) {
  StateUse use;
  read(object, "live", use.live);
  read(object, "since", use.since);
  read(object, "until", use.until);
  read(object, "source", use.source);
  read(object, "saves", use.saves);
  return use;
}

Run to_run(nb::handle object) {
  Run run;
  read(object, "tokens", run.tokens);
  read(object, "start", run.start);
  read(object, "pages", run.pages);
  read(object, "window_pages", run.window_pages);
  read(object, "prompt", run.prompt);
  read(object, "output", run.output);
  read(object, "seat", run.seat);
  read(object, "teaches", run.teaches);
  read(object, "kept_pages", run.kept_pages);
  read(object, "kept_output", run.kept_output);
  run.sampling = to_sampling(object.attr("sampling"));
  if (nb::object state = object.attr("state"); !state.is_none()) run.state = to_state_use(state);
  for (nb::handle source : object.attr("rows")) {
    Row& row = run.rows.emplace_back();
    read(source, "key", row.key);
    read(source, "forced", row.forced);
  }
  return run;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : runnable_kernels()) names.push_back(kernels->name);
  return names;
}

void construct(Runner* runner, nb::handle description, nb::handle weights, bool fills, bool narrow_cache,
               int tokenizer_size, const std::string& instruction_set, int threads, nb::handle on_layer) {
  for (const Kernels* kernels : runnable_kernels()) {
    if (kernels->name != instruction_set) continue;
    const auto pool = Pool::shared(threads);
    Architecture arch = pack_architecture(description, weights, fills, *kernels, *pool, on_layer);
    new (runner)
        Runner(std::move(arch), narrow_cache ? Dtype::float16 : Dtype::float32, tokenizer_size, *kernels, pool);
    return;
  }
  throw std::invalid_argument("This CPU cannot run " + instruction_set + ".");
}

nb::list matrices(Runner& runner) {
  nb::list views;
  for (const std::span<std::byte> bytes : runner.model.arch.memory.taken) {
    views.append(nb::ndarray<nb::numpy, uint8_t>(bytes.data(), {bytes.size()}, nb::find(runner)));
  }
  return views;
}

void allocate(Runner& runner, int pages, int window_pages, int live_states, int saved_states, int log_rows) {
  runner.abandon();
  runner.model.cache.allocate(pages);
  runner.model.window_cache.allocate(window_pages);
  runner.model.states.allocate(live_states, saved_states, log_rows);
}

void forward(Runner& runner, const nb::list& runs) {
  Plan plan;
  for (nb::handle run : runs) plan.push_back(to_run(run));
  nb::gil_scoped_release release;
  runner.forward(std::move(plan));
}

nb::list pick(Runner& runner, const std::vector<std::vector<std::optional<MaskArray>>>& arrays) {
  Masks masks;
  for (const auto& rows : arrays) {
    masks.emplace_back();
    for (const auto& array : rows) {
      if (array && array->size() < runner.mask_words()) throw std::invalid_argument("A mask must span the vocabulary.");
      masks.back().push_back(array ? array->data() : nullptr);
    }
  }
  const auto picks = [&] {
    nb::gil_scoped_release release;
    return runner.pick(masks);
  }();
  nb::list runs;
  for (const auto& run : picks) {
    nb::list rows;
    for (const Pick& pick : run) rows.append(nb::make_tuple(pick.token, pick.logprob, pick.top));
    runs.append(rows);
  }
  return runs;
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a runner may rightly still be alive when the interpreter exits
  module.def("instruction_sets", instruction_sets);
  nb::class_<Runner>(module, "Runner")
      .def("__init__", construct)
      .def("page_bytes", [](const Runner& runner) { return runner.model.cache.page_bytes(); })
      .def("window_page_bytes", [](const Runner& runner) { return runner.model.window_cache.page_bytes(); })
      .def("state_bytes", [](const Runner& runner) { return runner.model.states.state_bytes(); })
      .def("log_row_bytes", [](const Runner& runner) { return runner.model.states.log_row_bytes(); })
      .def("matrices", matrices)
      .def("allocate", allocate)
      .def("forward", forward)
      .def("pick", pick)
      .def_ro("likeliest", &Runner::likeliest);
}

}  // namespace asyncspec
