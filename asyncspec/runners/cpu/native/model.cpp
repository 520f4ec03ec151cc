#include "model.h"

namespace asyncspec {
namespace {

constexpr int kTaskTiles = 16;  // the most query tiles in a task; they share one fetch of their keys and values

bool all_below(const std::vector<int>& values, int limit) {
  return std::all_of(values.begin(), values.end(), [&](int value) { return 0 <= value && value < limit; });
}

template <class Size>
int largest(const Architecture& arch, const Size& size) {
  int most = 0;
  for (const Layer& layer : arch.layers) most = std::max(most, size(layer));
  return most;
}

int projected_size(const Layer& layer) {
  const Matrix& last = layer.mixer.inputs.back();
  return last.first_output + last.blocks * kBlock;
}

int mixed_size(const Layer& layer) { return layer.mixer.output.inputs; }

int gated_size(const Layer& layer) {
  return std::max(layer.dense ? layer.dense->mlp.down.inputs : 0, layer.input ? layer.input->output.inputs : 0);
}

int input_size(const Layer& layer) {
  const int expert_size = layer.mixture ? layer.mixture->experts[0].down.inputs : 0;
  return std::max({layer.mixer.inputs[0].inputs, mixed_size(layer), gated_size(layer), expert_size});
}

}  // namespace

Model::Model(Architecture described, Dtype cache_dtype, const Kernels& kernels, std::shared_ptr<Pool> pool)
    : arch(std::move(described)),
      kernels(kernels),
      pool(pool),
      cache(arch.layers, false, cache_dtype),
      window_cache(arch.layers, true, cache_dtype),
      states(arch.layers),
      multiplier_(kernels, *pool, arch, largest(arch, input_size)),
      experts_(multiplier_, arch.layers),
      residual_(arch.hidden_size()),
      layer_inputs_(arch.layer_embedding ? 2 * round_up(arch.layer_embedding->table.inputs, kGroup) : 0),
      projected_(largest(arch, projected_size)),
      mixed_(largest(arch, mixed_size)),
      gated_(largest(arch, gated_size)),
      sum_(arch.hidden_size()),
      branch_(arch.hidden_size()) {
  for (int index = 0; index < std::ssize(arch.layers); ++index) {
    const SelfAttention attention = arch.layers[index].mixer.attention.value_or(SelfAttention{});
    if (attention.slides()) window_ = std::max(window_, attention.window);
    if (!attention.shares) last_writer_ = index;
    const auto same = [&](const Rotations& rotations) { return rotations.rope == attention.rope; };
    rotations_of_.push_back(int(std::find_if(rotations_.begin(), rotations_.end(), same) - rotations_.begin()));
    if (rotations_of_.back() == std::ssize(rotations_)) {
      rotations_.push_back({attention.rope, Rows(2 * int(attention.rope.frequencies.size()))});
    }
  }
  link_matrices();
}

// Tells each matrix which one follows it, for prefetching. After a router that is not known, so it names itself.
void Model::link_matrices() {
  const Matrix* next = &arch.head;
  const auto link = [&](Matrix& matrix) { matrix.next = std::exchange(next, &matrix); };
  for (auto layer = arch.layers.rbegin(); layer != arch.layers.rend(); ++layer) {
    if (layer->input) link(layer->input->output), link(layer->input->gate);
    if (layer->dense) link(layer->dense->mlp.down);
    if (layer->mixture) {
      for (Mlp& expert : layer->mixture->experts) expert.down.next = next;
      next = layer->mixture->router.next = &layer->mixture->router;
    }
    if (layer->dense && layer->dense->gate) link(*layer->dense->gate);
    if (layer->dense) link(layer->dense->mlp.gate_up);
    if (layer->dense && layer->dense->mlp.split()) link(layer->dense->mlp.up);
    link(layer->mixer.output);
    std::for_each(layer->mixer.inputs.rbegin(), layer->mixer.inputs.rend(), link);
  }
  if (arch.layer_embedding) link(arch.layer_embedding->projection);
}

void Model::forward(const Plan& plan) {
  require(!plan.empty(), "A plan needs at least one run.");
  for (const Run& run : plan) check(run);
  states.check(plan);
  embed(plan);
  for (int index = 0; index < std::ssize(arch.layers); ++index) {
    const Mixer& mixer = arch.layers[index].mixer;
    for (const Matrix& part : mixer.inputs) multiply(residual_, mixer.norm, part, Epilogue::store, projected_);
    mixer.attention ? cache_keys_and_values(index) : recur(index, plan);
    if (index == last_writer_) keep_rows_with_logits(plan, mixer.attention ? projected_ : mixed_);
    if (rows() == 0) return;
    if (mixer.attention) attend(attention_of(index));
    finish_layer(index);
  }
}

void Model::check(const Run& run) const {
  require(!run.tokens.empty() && run.rows.size() <= run.tokens.size(), "A run needs a token, and one for each row.");
  require(run.start >= 0 && std::ssize(run.pages) == divide_up<int64_t>(run.end(), kPageSize),
          "A run's pages must be exactly those that hold its positions.");
  const int64_t dropped = std::ssize(run.pages) - std::ssize(run.window_pages);
  require(!window_ || (0 <= dropped && dropped <= std::max(0, run.start - window_ + 1) / kPageSize),
          "A run's window pages must hold the positions that it sees.");
  require(all_below(run.pages, cache.pages()) && all_below(run.window_pages, window_cache.pages()),
          "A run names a page that does not exist.");
  const int vocab_size = arch.vocab_size();
  const auto known = [&](const Row& row) { return !row.forced || (0 <= *row.forced && *row.forced < vocab_size); };
  require(all_below(run.tokens, vocab_size) && std::all_of(run.rows.begin(), run.rows.end(), known),
          "A run has a token outside the model's vocabulary.");
}

void Model::embed(const Plan& plan) {
  std::vector<int> tokens;
  locations_.clear();
  window_locations_.clear();
  for (const Run& run : plan) {
    tokens.insert(tokens.end(), run.tokens.begin(), run.tokens.end());
    const int dropped = int(run.pages.size() - run.window_pages.size());
    for (int i = 0; i < std::ssize(run.tokens); ++i) {
      locations_.push_back({run.start + i, run.pages.data()});
      window_locations_.push_back({run.start + i, run.window_pages.data(), dropped});
    }
  }
  for (Rows* buffer : {&residual_, &layer_inputs_, &projected_, &mixed_, &gated_, &sum_, &branch_})
    buffer->reserve(rows());
  for (Rotations& rotations : rotations_) rotations.rows.reserve(rows());
  multiplier_.for_each_row(rows(), [&](int row, int) {
    kernels.unpack(arch.embedding, tokens[row], residual_[row]);
    for (const auto& [rope, table] : rotations_) {
      const int half = int(rope.frequencies.size());
      for (int i = 0; i < half; ++i) {
        const double angle = locations_[row].position * rope.frequencies[i];  // a float product, as in transformers
        table[row][i] = float(std::cos(angle)) * rope.scale;
        table[row][half + i] = float(std::sin(angle)) * rope.scale;
      }
    }
  });
  if (arch.layer_embedding) embed_for_layers(*arch.layer_embedding, tokens);
}

// The first half of a row of `layer_inputs_` gets the result. The second is room for the table's row.
void Model::embed_for_layers(const LayerEmbedding& embedding, const std::vector<int>& tokens) {
  multiply(residual_, {}, embedding.projection, Epilogue::store, layer_inputs_);
  multiplier_.for_each_row(rows(), [&](int row, int) {
    float *inputs = layer_inputs_[row], *looked_up = inputs + layer_inputs_.stride() / 2;
    kernels.unpack(embedding.table, tokens[row], looked_up);
    for (int i = 0; i < embedding.table.inputs; i += int(embedding.norm.size())) normalize(inputs + i, embedding.norm);
    for (int i = 0; i < embedding.table.inputs; ++i) inputs[i] += looked_up[i];
  });
}

Attention Model::attention_of(int index) const {
  const SelfAttention& layer = *arch.layers[index].mixer.attention;
  if (layer.slides()) return {layer, window_cache.layer(index), window_locations_.data(), projected_, mixed_};
  return {layer, cache.layer(index), locations_.data(), projected_, mixed_};
}

void Model::cache_keys_and_values(int index) {
  const Attention attention = attention_of(index);
  const SelfAttention& layer = attention.layer;
  const Rows& rotations = rotations_[rotations_of_[index]].rows;
  const int kv_heads = layer.shares ? 0 : layer.kv_heads, rotated = layer.heads + kv_heads;
  multiplier_.for_each_row(rows(), [&](int row, int) {
    for (int h = 0; h < rotated + kv_heads; ++h) {
      const Norm& norm = h < layer.heads ? layer.query_norm : h < rotated ? layer.key_norm : layer.value_norm;
      normalize(projected_[row] + h * layer.head_dim, norm);
    }
    kernels.apply_rope(projected_[row], rotated, layer.head_dim, rotations[row], int(layer.rope.frequencies.size()));
    if (!layer.shares) kernels.write_kv(attention, row);
  });
}

// A task is one value head of one run. Each thread's share has the same part of every run, however long each is.
void Model::recur(int index, const Plan& plan) {
  const DeltaNet& net = *arch.layers[index].mixer.delta_net;
  const int runs = int(plan.size());
  std::vector<int> first_rows = {0};
  for (const Run& run : plan) first_rows.push_back(first_rows.back() + int(run.tokens.size()));
  const size_t room = Recurrence::scratch_size(net);
  scratch_.reserve(room * pool->threads());
  pool->for_each(runs * net.value_heads, [&](int task, int thread) {
    const int head = task / runs, run = task % runs;
    kernels.recur(
        {net, head, arch.norm_epsilon, {states, index, head, net}, plan[run], first_rows[run], projected_, mixed_},
        scratch_.data() + thread * room);
  });
}

// Drops the rows that need no logits. Once the last page or state has them, nothing else needs them. `pending` is what
// the layer has yet to read.
void Model::keep_rows_with_logits(const Plan& plan, const Rows& pending) {
  std::vector<const Rows*> buffers = {&residual_, &layer_inputs_, &pending};
  for (const Rotations& rotations : rotations_) buffers.push_back(&rotations.rows);
  size_t kept = 0, first = 0;
  for (const Run& run : plan) {
    for (size_t r = 0; r < run.rows.size(); ++r) {
      if (!run.needs_logits(r)) continue;
      const size_t row = first + run.token_of(r);
      locations_[kept] = locations_[row];
      window_locations_[kept] = window_locations_[row];
      for (const Rows* buffer : buffers)
        std::copy_n((*buffer)[row], row > kept ? buffer->stride() : 0, (*buffer)[kept]);
      ++kept;
    }
    first += run.tokens.size();
  }
  locations_.resize(kept);
}

void Model::attend(const Attention& attention) {
  const SelfAttention& layer = attention.layer;
  std::vector<Queries> tasks;
  int positions = 0;
  const int group = layer.heads_per_kv();
  const int task_tiles =
      std::clamp(rows() * layer.heads / kTileQueries / (Multiplier::kThreadTasks * pool->threads()), 1, kTaskTiles);
  for (int begin = 0, end = 0; begin < rows(); begin = end) {
    while (end < rows() && locations_[end].pages == locations_[begin].pages) ++end;
    positions = std::max(positions, round_up(locations_[end - 1].position + 1, kPageSize));
    const Tiling tiling((end - begin) * group, task_tiles * kTileQueries);
    for (int kv_head = 0; kv_head < layer.kv_heads; ++kv_head) {
      for (int t = 0; t < tiling.tiles; ++t)
        tasks.push_back({kv_head, begin * group + tiling.begin(t), tiling.size(t)});
    }
  }
  const size_t room = size_t(kTileQueries) * positions;
  scratch_.reserve(room * pool->threads());
  const int count = int(tasks.size());
  std::vector<int> expected(pool->threads(), -1);  // each thread's next task
  pool->for_each(count, [&](int task, int thread) {
    const int next = std::min(task + 1, count - 1);
    const bool fetched = std::exchange(expected[thread], next) == task;
    kernels.attend(attention, tasks[task], fetched, tasks[next], scratch_.data() + thread * room);
  });
  if (!layer.gated) return;
  multiplier_.for_each_row(rows(), [&](int row, int) {
    kernels.gate_by_sigmoid(mixed_[row], projected_[row] + layer.first_gate(), layer.q_size());
  });
}

// `add(rows)` adds something to the rows that it is given. This adds it to `target`, normalized.
template <class Add>
void Model::add_normalized(const Norm& norm, const Rows& target, const Rows& scratch, const Add& add) {
  if (norm.empty()) return add(target);
  std::fill(scratch[0], scratch[rows()], 0.f);
  add(scratch);
  multiplier_.for_each_row(rows(), [&](int row, int) {
    float *values = scratch[row], *sums = target[row];
    normalize(values, norm);
    for (size_t i = 0; i < norm.size(); ++i) sums[i] += values[i];
  });
}

void Model::finish_layer(int index) {
  const Layer& layer = arch.layers[index];
  add_normalized(layer.mixer.post_norm, residual_, sum_,
                 [&](const Rows& target) { multiply(mixed_, {}, layer.mixer.output, Epilogue::add, target); });
  add_normalized(layer.post_norm, residual_, sum_, [&](const Rows& target) { feed_forward(layer, target); });
  if (layer.input) {
    add_normalized(layer.input->post_norm, residual_, sum_,
                   [&](const Rows& target) { add_layer_input(*layer.input, index, target); });
  }
  if (layer.scale != 1) std::for_each(residual_[0], residual_[rows()], [&](float& value) { value *= layer.scale; });
}

// `sum` may be the residual, so both parts read that before either adds to it.
void Model::feed_forward(const Layer& layer, const Rows& sum) {
  const auto& dense = layer.dense;
  if (dense) {
    if (dense->mlp.split()) multiply(residual_, dense->norm, dense->mlp.up, Epilogue::store, gated_);
    multiply(residual_, dense->norm, dense->mlp.gate_up, dense->mlp.gating(), gated_);
    if (dense->gate) weigh_rows(*dense);
  }
  if (const auto& mixture = layer.mixture) {
    add_normalized(mixture->post_norm, sum, branch_,
                   [&](const Rows& target) { experts_.run(*mixture, rows(), residual_, target); });
  }
  if (dense) {
    add_normalized(dense->post_norm, sum, branch_, [&](const Rows& target) {
      if (!dense->gate) return multiply(gated_, {}, dense->mlp.down, Epilogue::add, target);
      multiplier_.multiply(rows(), gated_, {}, dense->mlp.down, Epilogue::add_share, target, shares_.data());
    });
  }
}

void Model::weigh_rows(const Dense& dense) {
  multiply(residual_, dense.norm, *dense.gate, Epilogue::store, branch_);
  shares_.resize(rows());
  for (int row = 0; row < rows(); ++row) {
    shares_[row] = {row, 1};
    kernels.gate_by_sigmoid(&shares_[row].weight, branch_[row], 1);
  }
}

void Model::add_layer_input(const LayerInput& input, int index, const Rows& target) {
  const int size = input.gate.outputs;
  for (int row = 0; row < rows(); ++row) std::copy_n(layer_inputs_[row] + index * size, size, gated_[row]);
  multiply(residual_, {}, input.gate, Epilogue::gate_output, gated_);
  multiply(gated_, {}, input.output, Epilogue::add, target);
}

void Model::project(const std::vector<int>& finals, const std::vector<int>& blocks, const Rows& logits) {
  const auto state = [&](int row) { return residual_[finals[row]]; };
  const Tiles tiles = multiplier_.set_inputs(int(finals.size()), state, arch.norm, arch.head);
  const Product product = multiplier_.product(tiles, arch.head, Epilogue::store, logits);
  const int tasks = int(blocks.size());
  pool->for_each(tasks, [&](int task, int) {
    kernels.multiply(product, blocks[task], arch.head.block(blocks[std::min(task + 1, tasks - 1)]));
  });
}

}  // namespace asyncspec
