// Random models, page tables, uses of states and steps on every instruction set that this CPU runs; see fuzz.sh.
// Each must give the bits of the portable kernels on one thread, a token a step.

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <stdexcept>

#include "packer.h"
#include "runner.h"

using namespace asyncspec;

namespace {

constexpr int kSequences = 3;
constexpr int kMaxPages = 6;  // of a sequence
constexpr int kLongestWindow = 40;
constexpr int kLogRows = 5;
constexpr int kLargestTensor = 640 * 288;

std::mt19937 generator;

int between(int low, int high) { return std::uniform_int_distribution(low, high)(generator); }

template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[between(0, int(choices.size()) - 1)];
}

void expect(bool condition, const char* what) {
  if (!condition) throw std::logic_error(what);
}

// Every tensor is some stretch of these.
std::vector<uint32_t> random_floats() {
  std::vector<uint32_t> values(2 * kLargestTensor);
  for (uint32_t& value : values) {  // both halves are alike, so that they are small numbers in 16 bits too
    value = (std::bit_cast<uint32_t>(between(-1000, 1000) / 3000.f) >> 16) * 0x10001;
  }
  return values;
}

// A block has a byte for each level, and then the numbers of the fields.
Encoding random_encoding(int size) {
  Encoding encoding{{one_of({2, 3, 4, 4, 5, 6, 8}), between(0, 9)}, size, size};
  Layout& layout = encoding.layout;
  for (int i = 0, least = one_of({-127, 0}), count = layout.bits == 4 ? one_of({0, 16}) : 0; i < count; ++i) {
    layout.table.push_back(int8_t(between(least, 127)));
  }
  const auto in_turn = [](int width, int count, int byte) {
    Stored::Part part{width};
    for (int i = 0; i < count; ++i) part.positions.push_back(8 * byte + i * width);
    return Stored{{part}};
  };
  encoding.levels = in_turn(8, size, 0);
  const int span = std::min(size, one_of({16, 32, 64, 256}));
  const auto add = [&](FieldName name, Field field) {
    layout.fields[name] = field;
    encoding.fields[name] = in_turn(field.width(), size / field.span, encoding.bytes);
    encoding.bytes += round_up(size / field.span * field.width() / 8, 4);
  };
  add(kScale, {one_of({Number::float16, Number::bfloat16, Number::float32}), span});
  if (size == kChunk && between(0, 1)) add(kOuterScale, {Number::float16, size});
  if (const int kind = between(0, 3); kind == 1) {
    add(kZeros, {Number::int8, span});
  } else if (kind == 2) {
    add(kOffset, {Number::int8, span});
    if (size == kChunk) add(kOuterOffset, {Number::bfloat16, size});
  }
  return encoding;
}

Form random_form(int columns, bool quantized) {
  Form form{one_of({Dtype::float32, Dtype::bfloat16, Dtype::float16})};
  form.packed = quantized ? Dtype::int8 : form.stored;
  if (const int size = one_of({16, 32, 256}); columns % size == 0) {
    form = {Dtype::levels, random_encoding(size), quantized ? Dtype::levels : Dtype::float32};
    form.layout = form.encoding.layout;
  } else if (quantized && between(0, 1)) {
    const int bits = between(4, 6);
    form.packed = Dtype::levels;
    form.layout = {bits, 1 << (bits - 1), {}, {{{Number::int8, one_of({16, 32})}, {Number::float32, kChunk}}}, true};
  }
  if (between(0, 4) == 0) {
    form.order.resize(columns);
    std::iota(form.order.begin(), form.order.end(), 0);
    std::shuffle(form.order.begin(), form.order.end(), generator);
  }
  return form;
}

// Often whole blocks of levels.
int random_size(int most) { return between(0, 1) ? between(1, most) : one_of({16, 32, 96, 256, 288}); }

// One seed gives the same model on any kernels.
class RandomModel {
 public:
  RandomModel(const std::vector<uint32_t>& floats, const Kernels& kernels, Pool& pool)
      : floats_(floats), packer_(kernels, pool, arch.memory) {
    arch.norm_epsilon = 1e-5f;
    if (between(0, 1)) arch.activation = {1.6f, 0.07f, 2, 1};
    const int layers = between(1, 3), vocab_size = between(1, 200), input_size = one_of({0, between(1, 40)});
    while (std::ssize(arch.layers) < layers) arch.layers.push_back(layer(input_size));
    if (input_size) {
      const int width = layers * input_size;
      arch.layer_embedding = {matrix(vocab_size, width), matrix(width, hidden_), vector(input_size)};
    }
    arch.norm = vector(hidden_);
    arch.head = matrix(vocab_size, hidden_);
    arch.head.cap = one_of({0.f, 3.f});
    arch.embedding = between(0, 1) ? arch.head : matrix(vocab_size, hidden_);
  }

  Architecture arch{};
  const bool quantized = between(0, 1);

 private:
  Layer layer(int input_size) {
    Layer layer{between(0, 2) ? attention() : delta_net()};
    const int parts = between(1, 3);
    if (parts & 1) layer.dense = Dense{vector(hidden_), maybe(hidden_), mlp(random_size(140), between(0, 1))};
    if (parts & 1 && between(0, 1)) layer.dense->gate = matrix(1, hidden_);
    if (parts & 2) layer.mixture = mixture();
    layer.post_norm = maybe(hidden_);
    if (input_size) layer.input = {matrix(input_size, hidden_), matrix(hidden_, input_size), vector(hidden_)};
    layer.scale = one_of({1.f, 0.7f});
    return layer;
  }

  Mixer attention() {
    SelfAttention layer{0, between(1, 2), 2 * between(1, 40), 0.2f, one_of({1, between(2, kLongestWindow), kNoWindow})};
    if (!arch.layers.empty() && arch.layers[0].mixer.attention && between(0, 2) == 0) {
      layer = *arch.layers[0].mixer.attention;
      layer.shares = 0;
    }
    layer.heads = layer.kv_heads * between(1, 4);
    layer.rope = {vector(between(1, layer.head_dim / 2)), 1.1f};
    if (between(0, 3) == 0) layer.rope = {};
    for (Norm* norm : {&layer.query_norm, &layer.key_norm, &layer.value_norm}) *norm = maybe(layer.head_dim);
    layer.gated = between(0, 1);
    layer.sinks = maybe(layer.heads);
    std::vector<Table> parts = {table(layer.q_size(), hidden_)};
    while (!layer.shares && parts.size() < 3) parts.push_back(table(layer.kv_size(), hidden_));
    if (between(0, 1)) parts.back().form = parts[parts.size() / 2].form = parts[0].form;
    if (layer.gated) parts.push_back(table(layer.q_size(), hidden_));
    return {vector(hidden_), maybe(hidden_), packer_.stack(parts), matrix(hidden_, layer.q_size()), layer};
  }

  Mixer delta_net() {
    const int key_heads = between(1, 2), heads = key_heads * between(1, 3);
    DeltaNet net{key_heads, heads, between(1, 40), one_of({between(1, 80), 64}), between(0, 1) == 1};
    for (int head = 0; head < heads; ++head) net.rates.push_back(one_of({0.f, -0.02f, -0.3f, -500.f}));
    net.step_bias = vector(heads);
    net.output_norm = vector(net.value_dim);
    net.set_convolution(vector(net.channels() * between(1, 5)));
    const int values = heads * net.value_dim;
    const std::vector<Table> parts = {table(net.channels(), hidden_), table(values, hidden_),
                                      table(2 * heads, hidden_)};
    return {vector(hidden_), {}, packer_.stack(parts), matrix(hidden_, values), {}, net};
  }

  Mixture mixture() {
    const int count = between(1, 35), size = random_size(70), split = between(0, 1);
    Mixture mixture{vector(hidden_), vector(hidden_), maybe(hidden_), packer_.single(table(count, hidden_))};
    mixture.chosen = between(1, std::min(count, 4));
    mixture.renormalized = between(0, 1);
    mixture.expert_scales = maybe(count);
    while (std::ssize(mixture.experts) < count) mixture.experts.push_back(mlp(size, split));
    mixture.uniform = std::ranges::all_of(mixture.experts, [&](const Mlp& each) {
      return !split && each.gate_up.takes_inputs_as(mixture.experts[0].gate_up);
    });
    return mixture;
  }

  Mlp mlp(int size, bool split) {
    if (split) return {matrix(size, hidden_), matrix(hidden_, size), matrix(size, hidden_)};
    Table gate = table(size, hidden_), up = table(size, hidden_);
    up.form = gate.form;
    return {packer_.interleave(gate, up), matrix(hidden_, size)};
  }

  Matrix matrix(int outputs, int inputs) {
    Matrix matrix = packer_.single(table(outputs, inputs));
    matrix.scale = one_of({1.f, 0.3f});
    return matrix;
  }

  Table table(int outputs, int inputs) const {
    const auto read = [start = &floats_[between(0, kLargestTensor)], inputs](int first, int,
                                                                             std::span<std::byte> bytes) {
      std::memcpy(bytes.data(), start + first * inputs, bytes.size());
    };
    return {"", outputs, inputs, random_form(inputs, quantized), read, maybe(outputs)};
  }

  std::vector<float> vector(int size) const {
    std::vector<float> values(size);
    for (float& value : values) value = between(-1000, 1000) / 3000.f;
    return values;
  }
  std::vector<float> maybe(int size) const { return between(0, 1) ? vector(size) : std::vector<float>(); }

  const std::vector<uint32_t>& floats_;
  Packer packer_;
  const int hidden_ = random_size(140);
};

struct Sequence {
  std::vector<int> tokens;
  Sampling sampling;
  std::vector<uint32_t> mask;  // empty for none
  std::vector<Pick> picks;     // the baseline's, after each token

  Run run(int begin, int end, int rows, const int* pages) const {
    Run run{{tokens.begin() + begin, tokens.begin() + end}, begin, {pages, pages + divide_up(end, kPageSize)}};
    for (int position = end - rows; position < end; ++position) run.rows.push_back({position * 0x9E3779B97F4A7C15, {}});
    const int passed = std::max(0, begin + 1 - kLongestWindow) / kPageSize;
    run.window_pages.assign(run.pages.begin() + passed, run.pages.end());
    run.sampling = sampling;
    run.output.assign(tokens.begin(), tokens.begin() + std::min(end, end - rows + 1));
    return run;
  }

  std::vector<Mask> masks(int rows) const { return std::vector<Mask>(rows, mask.empty() ? nullptr : mask.data()); }
};

Sequence random_sequence(int vocab_size) {
  Sequence sequence;
  for (int i = between(1, kMaxPages * kPageSize); i; --i) sequence.tokens.push_back(between(0, vocab_size - 1));
  sequence.sampling = {one_of({0.f, 0.8f, 1e-30f}), one_of({0, 3, 1000}), one_of({1.f, 0.5f}), one_of({0.f, 0.1f})};
  sequence.sampling.frequency_penalty = one_of({0.f, 0.5f});
  sequence.sampling.logit_bias[between(-5, 300)] = 2;
  if (between(0, 3)) sequence.sampling.logprobs = between(0, 250);
  if (between(0, 1)) {
    for (int word = 0; word < divide_up(vocab_size, 32); ++word) sequence.mask.push_back(between(0, 1) * generator());
    sequence.mask[0] |= 1;
  }
  return sequence;
}

void record_baseline(Runner& runner, Sequence& sequence) {
  int pages[kMaxPages];
  std::iota(pages, pages + kMaxPages, 0);
  for (int i = 0; i < std::ssize(sequence.tokens); ++i) {
    Run run = sequence.run(i, i + 1, 1, pages);
    if (runner.model.states.state_bytes()) run.state = StateUse{0, i, i + 1};
    runner.forward({run});
    sequence.picks.push_back(runner.pick({sequence.masks(1)})[0][0]);
  }
}

// Takes one sequence's state through random uses. Its saved states are its own, one for each page boundary.
class StateUser {
 public:
  explicit StateUser(int index) : index_(index) {}

  // Where the next run may start, if the last ended at `end`: a rewind into the log, or to a saved state.
  int rewind(int end) {
    if (!saved_.empty() && between(0, 9) == 0) {
      use_.until = saved_[between(0, int(saved_.size()) - 1)];
      source_ = slot(use_.until);
      return use_.until;
    }
    return between(0, 2) ? end : between(use_.until, end);
  }

  StateUse next(int end) {
    const int since = use_.until;
    use_ = {index_, since, between(std::max(since, end - kLogRows), end), std::exchange(source_, {})};
    for (int position = round_up(since + 1, kPageSize); position <= use_.until; position += kPageSize) {
      if (between(0, 1)) use_.saves.emplace_back(position, slot(position)), saved_.push_back(position);
    }
    return use_;
  }

 private:
  int slot(int position) const { return index_ * kMaxPages + position / kPageSize - 1; }

  int index_;
  StateUse use_;
  std::optional<int> source_;
  std::vector<int> saved_;  // positions
};

void expect_refusal_once_damaged(Runner& runner, Plan plan, const Masks& masks) {
  Run& run = plan[between(0, int(plan.size()) - 1)];
  const int outside = one_of({-1, 1000, std::numeric_limits<int>::max()});
  std::vector<int*> fields = {&run.start, &run.pages.back(), &run.window_pages.back(), &run.tokens.front()};
  if (auto& use = run.state) {
    fields.insert(fields.end(), {&use->live, &use->since, &use->until});
    if (use->source) fields.push_back(&*use->source);
    for (auto& [position, saved] : use->saves) fields.insert(fields.end(), {&position, &saved});
  }
  *fields[between(0, int(fields.size()) - 1)] = outside;
  try {
    runner.forward(plan);
    runner.pick(masks);
  } catch (const std::invalid_argument&) {
    return;
  }
  expect(false, "a damaged plan was run");
}

void expect_baseline_in_random_steps(Runner& runner, const std::vector<Sequence>& sequences) {
  std::vector<int> pages(kSequences * kMaxPages), done(kSequences);
  std::iota(pages.begin(), pages.end(), 0);
  std::shuffle(pages.begin(), pages.end(), generator);
  std::vector<StateUser> users;
  for (int i = 0; i < kSequences && runner.model.states.state_bytes(); ++i) users.emplace_back(i);
  while (true) {
    Plan plan;
    Masks masks;
    std::vector<const Pick*> expected;
    for (int i = 0; i < kSequences; ++i) {
      const int length = int(sequences[i].tokens.size());
      if (done[i] == length) continue;
      if (!users.empty()) done[i] = users[i].rewind(done[i]);
      const int count = std::min(length - done[i], between(1, one_of({2, 8, 90})));
      const int rows = between(0, count), begin = std::exchange(done[i], done[i] + count);
      plan.push_back(sequences[i].run(begin, done[i], rows, &pages[i * kMaxPages]));
      if (!users.empty()) plan.back().state = users[i].next(done[i]);
      masks.push_back(sequences[i].masks(rows));
      expected.push_back(sequences[i].picks.data() + done[i] - rows);
    }
    if (plan.empty()) return;
    expect_refusal_once_damaged(runner, plan, masks);
    runner.forward(plan);
    const auto picks = runner.pick(masks);
    for (size_t i = 0; i < plan.size(); ++i) {
      expect(picks[i].empty() == plan[i].rows.empty(), "a run has no picks");
      expect(std::equal(picks[i].begin(), picks[i].end(), expected[i]), "a pick differs from the baseline");
    }
  }
}

// Random numbers never come near the bounds within which some instruction sets sum in 16 bits.
void try_extreme_levels() {
  const Encoding encoding = random_encoding(kChunk);
  const auto read = [&](int, int count, std::span<std::byte> bytes) {
    std::ranges::fill(bytes, std::byte{0x3C});  // which is a finite number of any type
    for (int output = 0; output < count; ++output) {
      const int level = output < 16 ? output : output % 2 ? 255 : output % 4 ? 127 : 128;
      std::fill_n(&bytes[output * encoding.bytes], kChunk, std::byte(level));
    }
  };
  const auto pool = Pool::shared(1);
  const auto products = [&](const Kernels& kernels) {
    Architecture arch{};
    const Form form{Dtype::levels, encoding, Dtype::levels, encoding.layout};
    Matrix matrix = Packer(kernels, *pool, arch.memory).single({"", kBlock, kChunk, form, read});
    matrix.next = &matrix;
    Rows rows(kChunk);
    rows.reserve(2);
    std::fill(rows[0], rows[1], 1.f), std::fill(rows[1], rows[2], -1.f);
    Multiplier(kernels, *pool, arch, kChunk).multiply(2, rows, {}, matrix, Epilogue::store, rows);
    return std::vector(rows[0], rows[2]);
  };
  for (const Kernels* kernels : runnable_kernels())
    expect(products(*kernels) == products(kPortable), "a sum overflows");
}

void try_random_model(const std::vector<uint32_t>& floats) {
  const int tokenizer_size = between(1, 300);
  const auto seed = generator();
  const auto load = [&](const Kernels& kernels, int threads) {
    const auto pool = Pool::shared(threads);
    const std::mt19937 resumed = std::exchange(generator, std::mt19937(seed));
    RandomModel model(floats, kernels, *pool);
    generator = resumed;
    const Dtype cache_dtype = model.quantized ? Dtype::float16 : Dtype::float32;
    auto runner = std::make_unique<Runner>(std::move(model.arch), cache_dtype, tokenizer_size, kernels, pool);
    for (Cache* cache : {&runner->model.cache, &runner->model.window_cache}) cache->allocate(kSequences * kMaxPages);
    runner->model.states.allocate(kSequences, kSequences * kMaxPages, kLogRows);
    return runner;
  };

  std::vector<Sequence> sequences;
  const auto baseline = load(kPortable, 1);
  const int vocab_size = std::min(tokenizer_size, baseline->model.arch.vocab_size());
  for (int i = 0; i < kSequences; ++i) {
    record_baseline(*baseline, sequences.emplace_back(random_sequence(vocab_size)));
  }
  for (const Kernels* kernels : runnable_kernels()) {
    expect_baseline_in_random_steps(*load(*kernels, between(1, 4)), sequences);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const int models = argc > 1 ? std::atoi(argv[1]) : 20;
  const auto floats = random_floats();
  for (int seed = 0; seed < models; ++seed) {
    generator.seed(seed);
    try {
      try_random_model(floats);
      for (int i = 0; i < 20; ++i) try_extreme_levels();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "Model %d failed: %s\n", seed, error.what());
      return 1;
    }
  }
  for (const Kernels* kernels : runnable_kernels()) std::printf("%s: %d models agree\n", kernels->name, models);
}
