// Random models, page tables and steps on every instruction set that this CPU runs; see fuzz.sh.
// Each must give the bits of the portable kernels on one thread, a token a step.

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <stdexcept>

#include "runner.h"

using namespace asyncspec;

namespace {

constexpr int kSequences = 3;
constexpr int kMaxPages = 6;  // of a sequence

std::mt19937 generator;

int between(int low, int high) { return std::uniform_int_distribution(low, high)(generator); }

template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[between(0, int(choices.size()) - 1)];
}

void expect(bool condition, const char* what) {
  if (!condition) throw std::logic_error(what);
}

Architecture random_architecture() {
  Architecture arch{between(1, 200), between(1, 140), between(1, 140)};
  arch.kv_heads = between(1, 2);
  arch.heads = arch.kv_heads * between(1, 4);
  arch.head_dim = 2 * between(1, 40);
  arch.norm_epsilon = 1e-5f;
  for (int layer = between(1, 2); layer; --layer) arch.windows.push_back(one_of({1, between(2, 40), 1 << 30}));
  for (int i = 0; i < arch.head_dim / 2; ++i) arch.frequencies.push_back(1.f / (1 + i * i));
  arch.dtype = one_of({Dtype::int8, Dtype::int8, Dtype::bfloat16, Dtype::float16, Dtype::float32});
  return arch;
}

// Every tensor is some stretch of one file of random floats.
class RandomFile {
 public:
  RandomFile() : file_(std::tmpfile()) {
    std::vector<float> values(2 * kLargestTensor);
    for (float& value : values) value = between(-1000, 1000) / 3000.f;
    std::fwrite(values.data(), sizeof(float), values.size(), file_);
    std::fflush(file_);
  }
  ~RandomFile() { std::fclose(file_); }

  void add(Tensors& tensors, const std::string& name) const {
    tensors[name] = {fileno(file_), between(0, kLargestTensor) * int64_t(sizeof(float)), Dtype::float32};
  }

 private:
  static constexpr int kLargestTensor = 640 * 140;
  std::FILE* file_;
};

Tensors random_tensors(const RandomFile& file) {
  Tensors tensors;
  for (std::string name :
       {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"}) {
    file.add(tensors, name + "_proj.weight");
    if (between(0, 1)) file.add(tensors, name + "_proj.bias");
  }
  std::vector<std::string> others = {"input_layernorm", "post_attention_layernorm", "embed_tokens", "norm"};
  if (between(0, 1)) others.push_back("lm_head");
  if (between(0, 1)) others.insert(others.end(), {"self_attn.q_norm", "self_attn.k_norm"});
  for (const std::string& name : others) file.add(tensors, name + ".weight");
  return tensors;
}

struct Sequence {
  std::vector<int> tokens;
  Sampling sampling;
  std::vector<uint32_t> mask;  // empty for none
  std::vector<Pick> picks;     // the baseline's, after each token

  Run run(int begin, int end, int rows, const int* pages) const {
    Run run{{tokens.begin() + begin, tokens.begin() + end}, begin, {pages, pages + divide_up(end, kPageSize)}};
    for (int position = end - rows; position < end; ++position) run.rows.push_back({position * 0x9E3779B97F4A7C15, {}});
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
    runner.forward({sequence.run(i, i + 1, 1, pages)});
    sequence.picks.push_back(runner.pick({sequence.masks(1)})[0][0]);
  }
}

void expect_refusal_once_damaged(Runner& runner, Plan plan) {
  Run& run = plan[between(0, int(plan.size()) - 1)];
  const int outside = one_of({-1, 1000, std::numeric_limits<int>::max()});
  *one_of({&run.start, &run.pages.back(), &run.tokens.front()}) = outside;
  try {
    runner.forward(plan);
  } catch (const std::invalid_argument&) {
    return;
  }
  expect(false, "a damaged plan was run");
}

void expect_baseline_in_random_steps(Runner& runner, const std::vector<Sequence>& sequences) {
  std::vector<int> pages(kSequences * kMaxPages), done(kSequences);
  std::iota(pages.begin(), pages.end(), 0);
  std::shuffle(pages.begin(), pages.end(), generator);
  while (true) {
    Plan plan;
    Masks masks;
    std::vector<const Pick*> expected;
    for (int i = 0; i < kSequences; ++i) {
      const int count = std::min(int(sequences[i].tokens.size()) - done[i], between(1, one_of({2, 8, 60})));
      if (count == 0) continue;
      const int rows = between(0, count), begin = std::exchange(done[i], done[i] + count);
      plan.push_back(sequences[i].run(begin, done[i], rows, &pages[i * kMaxPages]));
      masks.push_back(sequences[i].masks(rows));
      expected.push_back(sequences[i].picks.data() + done[i] - rows);
    }
    if (plan.empty()) return;
    expect_refusal_once_damaged(runner, plan);
    runner.forward(plan);
    const auto picks = runner.pick(masks);
    for (size_t i = 0; i < plan.size(); ++i) {
      expect(picks[i].empty() == plan[i].rows.empty(), "a run has no picks");
      expect(std::equal(picks[i].begin(), picks[i].end(), expected[i]), "a pick differs from the baseline");
    }
  }
}

void try_random_model(const RandomFile& file) {
  const Architecture arch = random_architecture();
  const Tensors tensors = random_tensors(file);
  const int tokenizer_size = std::max(1, arch.vocab_size + between(-40, 10));
  const auto load = [&](const Kernels& kernels, int threads) {
    auto runner = std::make_unique<Runner>(arch, tokenizer_size, kernels, threads);
    runner->model.weights.load_ends(tensors);
    for (int layer = 0; layer < arch.layers(); ++layer) runner->model.weights.load_layer(layer, tensors);
    runner->model.cache.allocate(kSequences * kMaxPages);
    return runner;
  };

  std::vector<Sequence> sequences;
  const auto baseline = load(kPortable, 1);
  for (int i = 0; i < kSequences; ++i) {
    record_baseline(*baseline, sequences.emplace_back(random_sequence(std::min(tokenizer_size, arch.vocab_size))));
  }
  for (const Kernels* kernels : runnable_kernels()) {
    expect_baseline_in_random_steps(*load(*kernels, between(1, 4)), sequences);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const int models = argc > 1 ? std::atoi(argv[1]) : 20;
  const RandomFile file;
  for (int seed = 0; seed < models; ++seed) {
    generator.seed(seed);
    try {
      try_random_model(file);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "Model %d failed: %s\n", seed, error.what());
      return 1;
    }
  }
  for (const Kernels* kernels : runnable_kernels()) std::printf("%s: %d models agree\n", kernels->name, models);
}
