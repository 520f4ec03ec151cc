// Matrix products. A block of weights comes from memory once, and from the CPU's cache for each further tile of rows.

// The two functions below fill vectors `v` and `v + 1` of each row's results.

template <int kRows>
NOINLINE void multiply_integers(const Activations& input, int tile, const PanelGroup<int8_t>* panel,
                                BlockPrefetcher& shared, BlockRow* results, int v) {
  BlockPrefetcher fetcher = shared;  // a copy can stay in registers
  const int16_t* inputs = input.tile<int16_t>(tile);
  Floats totals[kRows][2] = {};

  for (const auto *group = panel, *end = panel + input.groups; group < end; ++group, inputs += kRows * kGroup) {
    Sums sums[kRows][2] = {};  // exact: 64 * 127 * 32767 < 2^31
    // Unrolled by two explicitly, because GCC's own unrolling of this loop spills the sums to memory.
    for (long first = 0; first < kGroup / 2; first += 2) {
      UNROLL for (long pair = first; pair < first + 2; ++pair) {
        fetcher.step();
        const Pairs left = load_pairs(group->weights[pair][0]), right = load_pairs(group->weights[pair][kLanes]);
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Pairs repeated = repeat_pair(load_as<int32_t>(inputs + r * kGroup + 2 * pair));
          sums[r][0] = add_products(sums[r][0], left, repeated);
          sums[r][1] = add_products(sums[r][1], right, repeated);
        }
      }
    }
    fetcher.step();
    UNROLL for (int side = 0; side < 2; ++side) {
      const Floats scales = load(group->scales + side * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        totals[r][side] = fma(__builtin_convertvector(total(sums[r][side]), Floats), scales, totals[r][side]);
      }
    }
  }

  const float* scales = &input.scales[input.starts[tile]];
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int side = 0; side < 2; ++side)
      results[r][v + side] = totals[r][side] * scales[r];
  }
  shared = fetcher;
}

template <int kRows, class T>
NOINLINE void multiply_floats(const Activations& input, int tile, const PanelGroup<T>* panel, BlockPrefetcher& fetcher,
                              BlockRow* results, int v) {
  const float* inputs = input.tile<float>(tile);
  Floats sums[kRows][2] = {};
  for (const auto *group = panel, *end = panel + input.groups; group < end; ++group, inputs += kRows * kGroup) {
    const float* rows[kRows];
    UNROLL for (int r = 0; r < kRows; ++r)
      rows[r] = inputs + r * kGroup;
    const T* const sides[2] = {group->weights[0], group->weights[0] + kLanes};
    add_outer_products(sums, rows, sides, kPanel, kGroup, fetcher);
  }
  UNROLL for (int r = 0; r < kRows; ++r)
    results[r][v] = sums[r][0], results[r][v + 1] = sums[r][1];
}

INLINE Floats one_plus_exp(Floats x) { return 1.f + exp(min(x, repeat(80))); }

INLINE Floats activate(const Activation& activation, Floats gate, Floats up) {
  const Floats limit = repeat(activation.limit);
  gate = min(gate, limit);
  up = max(min(up, limit), -limit) + activation.offset;
  return gate / one_plus_exp(-gate * (activation.slope + activation.cubic * gate * gate)) * up;
}

INLINE int outputs_of_block(const Product& product) { return product.epilogue == Epilogue::gate ? kBlock / 2 : kBlock; }

// Applies the matrix's bias, scale and cap, and then the epilogue.
INLINE void finish_tile(const Product& product, int block, int first, int rows, BlockRow* results) {
  constexpr int kVectors = kBlock / kLanes;
  const auto for_each = [&](int vectors, auto body) {
    for (int r = 0; r < rows; ++r) {
      UNROLL for (int v = 0; v < vectors; ++v)
        body(r, v, results[r][v]);
    }
  };
  const Matrix& matrix = product.matrix;
  if (!matrix.bias.empty()) {
    for_each(kVectors, [&](int, int v, Floats& x) { x += load(&matrix.bias[block * kBlock + v * kLanes]); });
  }
  if (const float scale = matrix.scale; scale != 1) for_each(kVectors, [&](int, int, Floats& x) { x *= scale; });
  if (const float cap = matrix.cap) {
    for_each(kVectors, [&](int, int, Floats& x) { x = cap - 2 * cap / one_plus_exp(x * (2 / cap)); });
  }

  const Activation activation = product.activation;
  const size_t stride = product.output.stride();
  float* const output = product.output[0] + matrix.first_output + block * outputs_of_block(product);
  const auto at = [=](int row, int v) { return output + row * stride + v * kLanes; };
  switch (product.epilogue) {
    case Epilogue::store:
      return for_each(kVectors, [&](int r, int v, Floats x) { store(at(first + r, v), x); });
    case Epilogue::add:
      return for_each(kVectors, [&](int r, int v, Floats x) { store(at(first + r, v), load(at(first + r, v)) + x); });
    case Epilogue::add_share:
      return for_each(kVectors, [&, shares = product.shares + first](int r, int v, Floats x) {
        store(at(shares[r].row, v), load(at(shares[r].row, v)) + x * shares[r].weight);
      });
    case Epilogue::gate:
      return for_each(kVectors / 2, [&](int r, int v, Floats x) {
        store(at(first + r, v), activate(activation, x, results[r][v + kVectors / 2]));
      });
    case Epilogue::gate_output:
      return for_each(kVectors, [&](int r, int v, Floats x) {
        store(at(first + r, v), activate(activation, x, load(at(first + r, v))));
      });
  }
}

// The tiles go in batches, which bound the memory for their results.
void multiply_in_batches(const Product& product, int block, const std::byte* upcoming) {
  constexpr int kBatchTiles = 16;
  const Tiling batches(product.tiles.count, kBatchTiles);
  const size_t steps = prefetch_steps(product.matrix) * product.tiles.count;
  BlockPrefetcher fetcher{reinterpret_cast<uintptr_t>(upcoming), divide_up(product.matrix.block_bytes, steps)};
  for (int batch = 0; batch < batches.tiles; ++batch) {
    const Tiles tiles{product.tiles.first + batches.begin(batch), batches.size(batch)};
    const int first = product.input.starts[tiles.first], end = product.input.starts[tiles.first + tiles.count];
    for (int row = first, width = outputs_of_block(product); row < end && !product.shares; ++row) {
      claim(product.output[row] + product.matrix.first_output + block * width, width * sizeof(float));
    }
    BlockRow results[kBatchTiles * kLevelRows];
    multiply_levels(product.input, tiles, product.matrix, block, fetcher, results);
    finish_tile(product, block, first, end - first, results);
  }
}

// `upcoming` is the block that this thread is likely to multiply next, which is prefetched meanwhile.
void multiply(const Product& product, int block, const std::byte* upcoming) {
  if (product.matrix.dtype == Dtype::levels) return multiply_in_batches(product, block, upcoming);
  const Tiles tiles = product.tiles;
  with_weight_type(product.matrix, [&]<class T>() {
    constexpr size_t kStepBytes = kPanel * std::max<size_t>(sizeof(T), 2);
    BlockPrefetcher fetcher{reinterpret_cast<uintptr_t>(upcoming), divide_up<size_t>(kStepBytes, tiles.count)};
    for (int tile = tiles.first; tile < tiles.first + tiles.count; ++tile) {
      const int first = product.input.starts[tile], rows = product.input.rows_in(tile);
      BlockRow results[kTileRows];
      for (int column = 0; column < kBlock; column += kPanel) {
        const PanelGroup<T>* panel = panel_of<T>(product.matrix, block * kBlock + column);
        with_constant<kTileRows>(rows, [&]<int kRows>() {
          if constexpr (std::is_same_v<T, int8_t>) {
            multiply_integers<kRows>(product.input, tile, panel, fetcher, results, column / kLanes);
          } else {
            multiply_floats<kRows>(product.input, tile, panel, fetcher, results, column / kLanes);
          }
        });
      }
      finish_tile(product, block, first, rows, results);
    }
  });
}
