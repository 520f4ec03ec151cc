// Matrix products. A block of weights comes from memory once, and from the CPU's cache for each further tile of rows.

// Prefetches the next block a little at a time while this one is multiplied, so that memory and arithmetic overlap.
struct BlockPrefetcher {
  INLINE void step() {
    prefetch(address);
    address += stride;
  }

  uintptr_t address;
  size_t stride;
};

using BlockRow = Floats[kBlock / kLanes];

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

  const float* scales = &input.scales[input.tiling.begin(tile)];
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

INLINE Floats silu(Floats x) { return x / (1.f + exp(min(-x, repeat(80)))); }

INLINE void finish_row(const Product& product, int block, int row, BlockRow& results) {
  constexpr int kVectors = kBlock / kLanes;
  if (!product.matrix.bias.empty()) {
    const float* bias = &product.matrix.bias[block * kBlock];
    UNROLL for (int v = 0; v < kVectors; ++v)
      results[v] += load(bias + v * kLanes);
  }
  if (product.epilogue == Epilogue::gate) {
    float* output = product.output[row] + block * kBlock / 2;
    UNROLL for (int v = 0; v < kVectors / 2; ++v)
      store(output + v * kLanes, silu(results[v]) * results[v + kVectors / 2]);
    return;
  }
  float* output = product.output[row] + block * kBlock;
  UNROLL for (int v = 0; v < kVectors; ++v, output += kLanes) {
    store(output, product.epilogue == Epilogue::add ? load(output) + results[v] : results[v]);
  }
}

// `upcoming` is the block that this thread is likely to multiply next, which is prefetched meanwhile.
void multiply(const Product& product, int block, const std::byte* upcoming) {
  const Tiling& tiling = product.input.tiling;
  with_weight_type(product.matrix, [&]<class T>() {
    constexpr size_t kStepBytes = kPanel * std::max<size_t>(sizeof(T), 2);
    BlockPrefetcher fetcher{reinterpret_cast<uintptr_t>(upcoming), divide_up<size_t>(kStepBytes, tiling.tiles)};
    for (int tile = 0; tile < tiling.tiles; ++tile) {
      const int first = tiling.begin(tile), rows = tiling.size(tile);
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
      for (int r = 0; r < rows; ++r) finish_row(product, block, first + r, results[r]);
    }
  });
}
