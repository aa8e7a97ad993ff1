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
// The library copies a value of either factor in the time of about this many multiplications.
constexpr int64_t kPackingCost = 16;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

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
  const float* Of(ffi::Buffer<ffi::F32> array, std::vector<float>& copy) const {
    const int64_t width = array.dimensions()[1];
    copy.reserve(picked.size() * width);
    for (int64_t row : picked) {
      copy.insert(copy.end(), array.typed_data() + row * width, array.typed_data() + (row + 1) * width);
    }
    return picked.empty() ? array.typed_data() : copy.data();
  }

  int64_t count;
  std::vector<int64_t> picked;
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
  std::vector<float> a_copy, b_copy;
  int64_t tile_rows, tile_columns;

  // Chooses the tiles with which `threads` finish soonest, and returns their number.
  int64_t ChooseTiles(int64_t threads) {
    const int64_t fewest = CeilDiv(n, std::clamp(kColumnsPerRow * m, kLeastTileColumns, kMostTileColumns));
    const int64_t copies = b.is_bfloat16 == in_bfloat16 ? 1 : 2;
    int64_t least_cost = INT64_MAX;
    for (int64_t down = 1; down <= std::min(threads, CeilDiv(m, kPackingCost)); ++down) {
      for (int64_t across = fewest; across < fewest + threads; ++across) {
        const int64_t rows = CeilDiv(m, down), columns = CeilDiv(n, across);
        const int64_t tile_cost = rows * columns + kPackingCost * (rows + copies * columns);
        const int64_t cost = CeilDiv(down * across, threads) * tile_cost;
        if (cost < least_cost) least_cost = cost, tile_rows = rows, tile_columns = columns;
      }
    }
    return CeilDiv(m, tile_rows) * CeilDiv(n, tile_columns);
  }

  void RunTile(int64_t tile) const {
    thread_local std::vector<float> left_copy, right_copy, result;
    const int64_t across = CeilDiv(n, tile_columns), row = tile / across * tile_rows;
    const int64_t column = tile % across * tile_columns;
    const int64_t rows = std::min(tile_rows, m - row), columns = std::min(tile_columns, n - column);
    // The library copies a transposed right factor slowly, so for few rows it is given the product's transpose.
    const bool swaps = b.is_transposed && 1 < rows && 4 * rows <= k, is_in_place = c_rows.empty() && !swaps;
    if (!is_in_place) result.resize(std::max<size_t>(result.size(), rows * columns));
    const int64_t step = b.is_bfloat16 || in_bfloat16 ? CeilDiv(k, CeilDiv(k, kMostTileDepth)) : k;
    for (int64_t done = 0; done < k; done += step) {
      const int64_t depth = std::min(step, k - done);
      const Factor left = a.Part(row, done, rows, depth, in_bfloat16, left_copy);
      const Factor right = b.Part(done, column, depth, columns, in_bfloat16, right_copy);
      const float kept = done ? 1 : is_in_place * beta;
      if (is_in_place) Multiply(rows, columns, depth, left, right, kept, c + row * n + column, n);
      else if (swaps) Multiply(columns, rows, depth, right.Transposed(), left.Transposed(), kept, result.data(), rows);
      else Multiply(rows, columns, depth, left, right, kept, result.data(), columns);
    }
    for (int64_t i = 0; i < rows && !is_in_place; ++i) {
      float* to = c + (c_rows.empty() ? row + i : c_rows[row + i]) * n + column;
      for (int64_t j = 0; j < columns; ++j) {
        to[j] = (beta ? to[j] : 0) + result[swaps ? j * rows + i : i * columns + j];
      }
    }
  }
};

ffi::Future Run(ffi::ThreadPool& pool, Product product, bool in_bfloat16) {
  // A single row takes as long as reading the matrix.
  product.in_bfloat16 = in_bfloat16 && product.m > 1;
  const int64_t work = product.m * product.n * product.k;
  if (work == 0) return RunJob(pool, 1, 0, 1, [](auto& job) { job.TakeItems([](int64_t) {}); });
  const int64_t most_threads = std::min(kMostThreads, CeilDiv(work, kLeastThreadWork));
  const int64_t threads = std::clamp<int64_t>(pool.num_threads(), 1, most_threads);
  const int64_t tiles = product.ChooseTiles(threads);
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

using Input = ffi::Buffer<ffi::F32>;
using Output = ffi::ResultBuffer<ffi::F32>;
using Needed = ffi::Buffer<ffi::PRED>;

// y = x matrices[index], with that matrix transposed if asked. `before` is as in SummedOuterProducts.
ffi::Future RowsTimesMatrix(ffi::ThreadPool pool, bool in_bfloat16, bool transposed, Input x, ffi::AnyBuffer matrices,
                            ffi::BufferR0<ffi::S32> index, Needed needed, ffi::RemainingArgs before, Output y) {
  PreferHugePages(y->untyped_data(), y->size_bytes());
  Rows rows(needed);
  Product p = {rows.count, y->dimensions()[1], x.dimensions()[1]};
  const size_t matrix_bytes = matrices.size_bytes() / matrices.dimensions()[0];
  const char* matrix = static_cast<const char*>(matrices.untyped_data()) + *index.typed_data() * matrix_bytes;
  p.a = {rows.Of(x, p.a_copy), p.k, false};
  p.b = {matrix, matrices.dimensions()[2], transposed, matrices.element_type() == ffi::BF16, /*dithers=*/true};
  p.beta = before.size(), p.c = y->typed_data(), p.c_rows = std::move(rows.picked);
  if (before.empty()) std::fill(p.c + (p.c_rows.empty() ? p.m * p.n : 0), p.c + y->element_count(), 0.f);
  return Run(pool, std::move(p), in_bfloat16);
}

// total = a' b. With a further argument, which is the same buffer as total, the product is added to that.
ffi::Future SummedOuterProducts(ffi::ThreadPool pool, bool in_bfloat16, Input a, Input b, Needed needed,
                                ffi::RemainingArgs before, Output total) {
  const Rows rows(needed);
  Product p = {a.dimensions()[1], b.dimensions()[1], rows.count};
  p.a = {rows.Of(a, p.a_copy), p.m, true}, p.b = {rows.Of(b, p.b_copy), p.n, false};
  p.beta = before.size(), p.c = total->typed_data();
  if (rows.count == 0 && before.empty()) std::fill_n(p.c, total->element_count(), 0.f);
  return Run(pool, std::move(p), in_bfloat16);
}

}  // namespace

extern "C" void sft_use_openblas(const OpenBlas* functions) { openblas = *functions; }
extern "C" void sft_use_onednn(const OneDnn* functions) { onednn = *functions; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(sft_rows_times_matrix, RowsTimesMatrix,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<bool>("in_bfloat16")
                                  .Attr<bool>("transposed").Arg<Input>().Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::BufferR0<ffi::S32>>().Arg<Needed>().RemainingArgs().Ret<Input>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(sft_summed_outer_products, SummedOuterProducts,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<bool>("in_bfloat16").Arg<Input>()
                                  .Arg<Input>().Arg<Needed>().RemainingArgs().Ret<Input>());

}  // namespace sft
