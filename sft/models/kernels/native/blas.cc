// Matrix products for jax.ffi. OpenBLAS or oneDNN multiplies; this file gives it tiles, one at a time on each of XLA's
// threads. The library's own threads would spin beside XLA's after each product.

#include <sys/mman.h>

#include <vector>

#include "gemm.h"
#include "threads.h"

namespace sft {
namespace {

// OpenBLAS has buffers for a fixed number of callers, and a thread needs some work to be worth waking.
constexpr int64_t kMostThreads = 64, kLeastThreadWork = 1 << 15;
// These bound the part of a factor that a thread converts at once, to float32 or to bfloat16.
constexpr int64_t kMostTileColumns = 1024, kMostTileDepth = 2048;
// With few rows, a tile has few columns, so that its part of the matrix stays cached from converting to multiplying.
constexpr int64_t kColumnsPerRow = 4, kLeastTileColumns = 48;
// A tile's width is a whole number of the widest vectors.
constexpr int64_t kVectorColumns = 16;
// The library copies a value of either factor in the time of about this many multiplications.
constexpr int64_t kPackingCost = 16;

// A product of few rows, as in decoding, goes to OpenBLAS.
constexpr int64_t kFewRows = 64;
// For many rows, oneDNN is up to a tenth faster if a transposed matrix is copied to plain blocks that fit the L2 cache.
constexpr int64_t kManyRows = 256, kBlockColumns = 192, kBlockDepth = 384;
// Cores differ in speed, so the last tiles are cut into ever narrower ones. They are multiples of the library's panel,
// and only a tile of this many multiplications is cut.
constexpr int64_t kPanelColumns = 48, kLeastCutWork = 1 << 25;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The least multiple of `unit` of which so many `parts` cover `size`.
int64_t PartSize(int64_t size, int64_t parts, int64_t unit) { return unit * CeilDiv(size, unit * parts); }

// The rows of an array that a product takes: all up to the last needed one, or only the needed ones if those are few.
struct Rows {
  explicit Rows(ffi::Buffer<ffi::PRED> needed) {
    for (size_t row = 0; row < needed.element_count(); ++row) {
      if (needed.typed_data()[row]) picked.push_back(row);
    }
    count = picked.empty() ? 0 : picked.back() + 1;
    if (4 * picked.size() >= 3 * static_cast<size_t>(count)) picked.clear();
    else count = picked.size();
  }

  // These rows of `array`. `copy` holds them if they are not its first ones.
  Factor Of(ffi::AnyBuffer array, std::vector<char>& copy) const {
    const int64_t width = array.dimensions()[1], bytes = width * ffi::ByteWidth(array.element_type());
    const char* first = static_cast<const char*>(array.untyped_data());
    copy.reserve(picked.size() * bytes);
    for (int64_t row : picked) copy.insert(copy.end(), first + row * bytes, first + (row + 1) * bytes);
    return {picked.empty() ? first : copy.data(), width, false, array.element_type() == ffi::BF16};
  }

  int64_t count;
  std::vector<int64_t> picked;
};

struct Tile {
  int64_t row, rows, column, columns;
};

// c = a b + beta c, where a is m x k and b is k x n. beta is 0 or 1.
struct Product {
  int64_t m, n, k;
  Factor a, b;
  float beta, *c;
  // Whether the factors are rounded to bfloat16. The sums are float32 in any case.
  bool in_bfloat16;
  // If there are any: the row of c for each row of the result.
  std::vector<int64_t> c_rows;
  // What a and b point to, if they are copies.
  std::vector<char> a_copy, b_copy;
  std::vector<Tile> tiles;

  // Whether b is copied to plain blocks, whose sides must be multiples of 4.
  bool transposes() const {
    return b.is_transposed && !in_bfloat16 && onednn.of_float32 && m >= kManyRows && n % 4 == 0 && k % 4 == 0;
  }

  // Chooses the tiles with which `threads` finish soonest.
  void ChooseTiles(int64_t threads) {
    const int64_t most_columns = transposes() ? kBlockColumns : kMostTileColumns;
    const int64_t fewest = CeilDiv(n, std::clamp(kColumnsPerRow * m, kLeastTileColumns, most_columns));
    const int64_t copies = b.is_bfloat16 == in_bfloat16 && !transposes() ? 1 : 2;
    int64_t least_cost = INT64_MAX, tile_rows = m, tile_columns = n;
    for (int64_t down = 1; down <= std::min(threads, CeilDiv(m, kPackingCost)); ++down) {
      for (int64_t across = fewest; across < fewest + threads; ++across) {
        const int64_t rows = CeilDiv(m, down), columns = PartSize(n, across, kVectorColumns);
        const int64_t tile_cost = rows * columns + kPackingCost * (rows + copies * columns);
        const int64_t cost = CeilDiv(down * across, threads) * tile_cost;
        if (cost < least_cost) least_cost = cost, tile_rows = rows, tile_columns = columns;
      }
    }
    for (int64_t row = 0; row < m; row += tile_rows) {
      for (int64_t column = 0; column < n; column += tile_columns) {
        tiles.push_back({row, std::min(tile_rows, m - row), column, std::min(tile_columns, n - column)});
      }
    }
    if (threads > 1 && !in_bfloat16) Taper(threads);  // In bfloat16, each further tile would repack the left factor.
  }

  // Moves a third of each of the last tiles to a new one, and then a third of those.
  void Taper(int64_t threads) {
    size_t next = tiles.size() - std::min<size_t>(threads, tiles.size());
    for (int cut = 0; cut < 2; ++cut) {
      for (const size_t end = tiles.size(); next < end; ++next) {
        const Tile tile = tiles[next];
        const int64_t moved = (tile.columns / 3 + kPanelColumns / 2) / kPanelColumns * kPanelColumns;
        if (moved == 0 || tile.rows * tile.columns * k < kLeastCutWork) continue;
        tiles[next].columns -= moved;
        tiles.push_back({tile.row, tile.rows, tile.column + tile.columns - moved, moved});
      }
    }
  }

  void RunTile(int64_t tile) const {
    thread_local std::vector<float> left_copy, right_copy, result;
    const auto [row, rows, column, columns] = tiles[tile];
    // The library copies a transposed right factor slowly, so for few rows it is given the product's transpose.
    const bool swaps = b.is_transposed && !transposes() && 1 < rows && 4 * rows <= k;
    const bool is_in_place = c_rows.empty() && !swaps, is_thin = m <= kFewRows;
    if (!is_in_place) result.resize(std::max<size_t>(result.size(), rows * columns));
    float* const sums = is_in_place ? c + row * n + column : result.data();
    const int64_t most_depth = transposes() ? kBlockDepth : b.is_bfloat16 || in_bfloat16 ? kMostTileDepth : k;
    const int64_t step = PartSize(k, CeilDiv(k, most_depth), 4);
    for (int64_t done = 0; done < k; done += step) {
      const int64_t depth = std::min(step, k - done);
      const Factor left = a.Part(row, done, rows, depth, in_bfloat16, left_copy);
      const Factor right = transposes() ? b.PlainPart(done, column, depth, columns, right_copy)
                                        : b.Part(done, column, depth, columns, in_bfloat16, right_copy);
      const float kept = done ? 1 : is_in_place * beta;
      if (swaps) Multiply(columns, rows, depth, right.Transposed(), left.Transposed(), kept, sums, rows, is_thin);
      else Multiply(rows, columns, depth, left, right, kept, sums, is_in_place ? n : columns, is_thin);
    }
    for (int64_t i = 0; i < rows && !is_in_place; ++i) {
      float* to = c + (c_rows.empty() ? row + i : c_rows[row + i]) * n + column;
      for (int64_t j = 0; j < columns; ++j) {
        to[j] = (beta ? to[j] : 0) + result[swaps ? j * rows + i : i * columns + j];
      }
    }
  }
};

ffi::Future Run(ffi::ThreadPool& pool, Product product) {
  // A single row takes as long as reading the matrix.
  product.in_bfloat16 = product.a.is_bfloat16 && product.m > 1;
  const int64_t work = product.m * product.n * product.k;
  if (work == 0) return RunJob(pool, 1, 0, 1, [](auto& job) { job.TakeItems([](int64_t) {}); });
  const int64_t most_threads = std::min(kMostThreads, CeilDiv(work, kLeastThreadWork));
  const int64_t threads = std::clamp<int64_t>(pool.num_threads(), 1, most_threads);
  product.ChooseTiles(threads);
  const int64_t tiles = product.tiles.size();
  return RunJob(pool, threads, std::move(product), tiles, [](Job<Product>& job) {
    SingleThreaded while_working;
    job.TakeItems([&](int64_t tile) { job.problem.RunTile(tile); });
  });
}

// XLA maps a call's temporaries afresh, and each small page of them costs a fault. NumPy gives the same advice.
void PreferHugePages(void* data, size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 1 << 21;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), skipped = -address % kHugePage;
  if (bytes >= 8 * kHugePage) madvise(reinterpret_cast<void*>(address + skipped), bytes - skipped, MADV_HUGEPAGE);
#endif
}

// In float32 or bfloat16. The first factor's type is the product's.
using Input = ffi::AnyBuffer;
using Output = ffi::ResultBuffer<ffi::F32>;
using Needed = ffi::Buffer<ffi::PRED>;

// y = x matrices[index], with that matrix transposed if asked. `before` is as in SummedOuterProducts.
ffi::Future RowsTimesMatrix(ffi::ThreadPool pool, bool transposed, Input x, Input matrices,
                            ffi::BufferR0<ffi::S32> index, Needed needed, ffi::RemainingArgs before, Output y) {
  PreferHugePages(y->untyped_data(), y->size_bytes());
  Rows rows(needed);
  Product p = {rows.count, y->dimensions()[1], x.dimensions()[1]};
  const size_t matrix_bytes = matrices.size_bytes() / matrices.dimensions()[0];
  const char* matrix = static_cast<const char*>(matrices.untyped_data()) + *index.typed_data() * matrix_bytes;
  p.a = rows.Of(x, p.a_copy);
  p.b = {matrix, matrices.dimensions()[2], transposed, matrices.element_type() == ffi::BF16};
  p.beta = before.size(), p.c = y->typed_data(), p.c_rows = std::move(rows.picked);
  if (before.empty()) std::fill(p.c + (p.c_rows.empty() ? p.m * p.n : 0), p.c + y->element_count(), 0.f);
  return Run(pool, std::move(p));
}

// total = a' b. With a further argument, which is the same buffer as total, the product is added to that.
ffi::Future SummedOuterProducts(ffi::ThreadPool pool, Input a, Input b, Needed needed, ffi::RemainingArgs before,
                                Output total) {
  const Rows rows(needed);
  Product p = {a.dimensions()[1], b.dimensions()[1], rows.count};
  p.a = rows.Of(a, p.a_copy).Transposed(), p.b = rows.Of(b, p.b_copy);
  p.beta = before.size(), p.c = total->typed_data();
  if (rows.count == 0 && before.empty()) std::fill_n(p.c, total->element_count(), 0.f);
  return Run(pool, std::move(p));
}

}  // namespace

extern "C" void sft_use_openblas(const OpenBlas* functions) { openblas = *functions; }
extern "C" void sft_use_onednn(const OneDnn* functions) { onednn = *functions; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(sft_rows_times_matrix, RowsTimesMatrix,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<bool>("transposed").Arg<Input>()
                                  .Arg<Input>().Arg<ffi::BufferR0<ffi::S32>>().Arg<Needed>().RemainingArgs()
                                  .Ret<ffi::Buffer<ffi::F32>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sft_summed_outer_products, SummedOuterProducts,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Input>().Arg<Input>().Arg<Needed>()
                                  .RemainingArgs().Ret<ffi::Buffer<ffi::F32>>());

}  // namespace sft
