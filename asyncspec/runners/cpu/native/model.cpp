#include "model.h"

#include <stdexcept>

namespace asyncspec {
namespace {

constexpr int kTaskRows = 2;     // rows in a task; fewer are not worth handing to another thread
constexpr int kTaskTiles = 16;   // the most query tiles in a task; they share one fetch of their keys and values
constexpr int kThreadTasks = 4;  // tasks to aim for on each thread, so that the threads finish at about the same time

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

bool all_below(const std::vector<int>& values, int limit) {
  return std::all_of(values.begin(), values.end(), [&](int value) { return 0 <= value && value < limit; });
}

// The weights that a thread will most likely need next: the following block of its share of this matrix or, at the end
// of that share, the first block of its share of the next matrix.
const std::byte* block_after(const Matrix& matrix, int block, const Pool& pool, int thread) {
  const int after = block + 1;
  if (after != pool.first_task(matrix.blocks, thread + 1) && after != matrix.blocks) return matrix.block(after);
  return matrix.next->block(pool.first_task(matrix.next->blocks, thread));
}

Architecture checked(Architecture arch) {
  require(std::min({arch.vocab_size, arch.hidden_size, arch.intermediate_size, arch.heads, arch.kv_heads, arch.head_dim,
                    arch.layers()}) > 0 &&
              arch.heads % arch.kv_heads == 0 && arch.head_dim == 2 * std::ssize(arch.frequencies) &&
              *std::min_element(arch.windows.begin(), arch.windows.end()) > 0,
          "The model's sizes do not fit together.");
  return arch;
}

}  // namespace

Model::Model(Architecture unchecked, const Kernels& kernels, std::shared_ptr<Pool> pool)
    : arch(checked(std::move(unchecked))),
      kernels(kernels),
      pool(pool),
      weights(arch, kernels, *pool),
      cache(arch),
      residual_(arch.hidden_size),
      rotations_(arch.head_dim),
      qkv_(arch.qkv_size()),
      attended_(arch.q_size()),
      gated_(arch.intermediate_size),
      scratch_(std::max({arch.hidden_size, arch.q_size(), arch.intermediate_size})) {
  scratch_.reserve(pool->threads());
}

void Model::forward(const Plan& plan) {
  require(weights.loaded(), "The weights are not loaded.");
  require(!plan.empty(), "A plan needs at least one run.");
  for (const Run& run : plan) check(run);
  embed(plan);
  for (int layer = 0; layer < arch.layers(); ++layer) {
    const Attention attention{arch, cache, layer, locations_.data(), qkv_, attended_};
    start_layer(attention);
    if (layer == arch.layers() - 1) keep_rows_with_logits(plan);
    if (rows() == 0) return;
    attend(attention);
    finish_layer(weights.layers[layer]);
  }
}

void Model::check(const Run& run) const {
  require(!run.tokens.empty() && run.rows.size() <= run.tokens.size(), "A run needs a token, and one for each row.");
  const int64_t end = run.start + std::ssize(run.tokens);
  require(run.start >= 0 && std::ssize(run.pages) == divide_up<int64_t>(end, kPageSize),
          "A run's pages must be exactly those that hold its positions.");
  require(all_below(run.pages, cache.pages()), "A run names a page that does not exist.");
  const auto known = [&](const Row& row) { return !row.forced || (0 <= *row.forced && *row.forced < arch.vocab_size); };
  require(all_below(run.tokens, arch.vocab_size) && std::all_of(run.rows.begin(), run.rows.end(), known),
          "A run has a token outside the model's vocabulary.");
}

template <class Body>
void Model::for_each_row(int rows, const Body& body) {
  const Tiling tasks(rows, std::max(kTaskRows, rows / (kThreadTasks * pool->threads())));
  pool->for_each(tasks.tiles, [&](int task, int thread) {
    for (int row = tasks.begin(task), end = tasks.begin(task + 1); row < end; ++row) body(row, thread);
  });
}

void Model::embed(const Plan& plan) {
  std::vector<int> tokens;
  locations_.clear();
  for (const Run& run : plan) {
    tokens.insert(tokens.end(), run.tokens.begin(), run.tokens.end());
    for (int i = 0; i < std::ssize(run.tokens); ++i) locations_.push_back({run.start + i, run.pages.data()});
  }
  for (Rows* buffer : {&residual_, &rotations_, &qkv_, &attended_, &gated_}) buffer->reserve(rows());
  for_each_row(rows(), [&](int row, int) {
    kernels.unpack(weights.embedding, tokens[row], residual_[row]);
    const int half = arch.head_dim / 2;
    for (int i = 0; i < half; ++i) {
      const double angle = locations_[row].position * arch.frequencies[i];  // a float product, as in transformers
      rotations_[row][i] = float(std::cos(angle));
      rotations_[row][half + i] = float(std::sin(angle));
    }
  });
}

// Runs a layer up to the point where its keys and values are in the cache.
void Model::start_layer(const Attention& attention) {
  const Layer& layer = weights.layers[attention.layer];
  multiply(residual_, layer.attention_norm, layer.qkv, Epilogue::store, qkv_);
  for_each_row(rows(), [&](int row, int) {
    const int heads = arch.heads + arch.kv_heads;
    for (int h = 0; h < heads && !layer.q_norm.empty(); ++h) {
      float* head = qkv_[row] + h * arch.head_dim;
      const auto& norm = h < arch.heads ? layer.q_norm : layer.k_norm;
      kernels.rms_norm(head, norm.data(), arch.head_dim, arch.norm_epsilon, head);
    }
    kernels.apply_rope(qkv_[row], heads, arch.head_dim, rotations_[row]);
    kernels.write_kv(attention, row);
  });
}

// Drops the rows that need no logits. Once the last layer has cached their keys and values, nothing else needs them.
void Model::keep_rows_with_logits(const Plan& plan) {
  size_t kept = 0, first = 0;
  for (const Run& run : plan) {
    for (size_t r = 0; r < run.rows.size(); ++r) {
      if (!run.needs_logits(r)) continue;
      const size_t row = first + run.token_of(r);
      locations_[kept] = locations_[row];
      for (Rows* buffer : {&residual_, &qkv_}) {
        std::memmove((*buffer)[kept], (*buffer)[row], buffer->stride() * sizeof(float));
      }
      ++kept;
    }
    first += run.tokens.size();
  }
  locations_.resize(kept);
}

void Model::attend(const Attention& attention) {
  std::vector<Queries> tasks;
  int positions = 0;
  const int group = arch.heads_per_kv();
  const int task_tiles =
      std::clamp(rows() * arch.heads / kTileQueries / (kThreadTasks * pool->threads()), 1, kTaskTiles);
  for (int begin = 0, end = 0; begin < rows(); begin = end) {
    while (end < rows() && locations_[end].pages == locations_[begin].pages) ++end;
    positions = std::max(positions, round_up(locations_[end - 1].position + 1, kPageSize));
    const Tiling tiling((end - begin) * group, task_tiles * kTileQueries);
    for (int kv_head = 0; kv_head < arch.kv_heads; ++kv_head) {
      for (int t = 0; t < tiling.tiles; ++t)
        tasks.push_back({kv_head, begin * group + tiling.begin(t), tiling.size(t)});
    }
  }
  const size_t room = size_t(kTileQueries) * positions;
  scores_.reserve(room * pool->threads());
  const int count = int(tasks.size());
  std::vector<int> expected(pool->threads(), -1);  // each thread's next task
  pool->for_each(count, [&](int task, int thread) {
    const int next = std::min(task + 1, count - 1);
    const bool fetched = std::exchange(expected[thread], next) == task;
    kernels.attend(attention, tasks[task], fetched, tasks[next], scores_.data() + thread * room);
  });
}

void Model::finish_layer(const Layer& layer) {
  multiply(attended_, {}, layer.attention_output, Epilogue::add, residual_);
  multiply(residual_, layer.mlp_norm, layer.gate_up, Epilogue::gate, gated_);
  multiply(gated_, {}, layer.down, Epilogue::add, residual_);
}

// Prepares `source(row)` for a product with the matrix. An empty `norm` leaves the values as they are.
template <class Source>
void Model::set_input(int rows, const Source& source, const std::vector<float>& norm, const Matrix& matrix) {
  input_.reshape(rows, kernels.tile_rows, matrix);
  for_each_row(rows, [&](int row, int thread) {
    const float* values = source(row);
    float* scratch = scratch_[thread];
    if (!norm.empty()) {
      kernels.rms_norm(values, norm.data(), matrix.inputs, arch.norm_epsilon, scratch);
      std::fill(scratch + matrix.inputs, scratch + matrix.groups * kGroup, 0.f);
      values = scratch;
    }
    kernels.set_input(input_, matrix, row, values, scratch);
  });
}

void Model::multiply(const Rows& source, const std::vector<float>& norm, const Matrix& matrix, Epilogue epilogue,
                     const Rows& target) {
  set_input(rows(), [&](int row) { return source[row]; }, norm, matrix);
  const Product product{input_, matrix, epilogue, target};
  pool->for_each(matrix.blocks, [&](int block, int thread) {
    kernels.multiply(product, block, block_after(matrix, block, *pool, thread));
  });
}

void Model::project(const std::vector<int>& states, const std::vector<int>& blocks, const Rows& logits) {
  set_input(int(states.size()), [&](int row) { return residual_[states[row]]; }, weights.final_norm, weights.head);
  const Product product{input_, weights.head, Epilogue::store, logits};
  const int tasks = int(blocks.size());
  pool->for_each(tasks, [&](int task, int) {
    kernels.multiply(product, blocks[task], weights.head.block(blocks[std::min(task + 1, tasks - 1)]));
  });
}

}  // namespace asyncspec
