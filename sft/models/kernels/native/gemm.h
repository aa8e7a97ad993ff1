// One matrix product on the calling thread, by OpenBLAS or oneDNN. blas.py opens both, and passes in their functions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

#include "transpose.h"

namespace sft {
namespace {

// Fortran's interface: matrices are column-major, and all arguments are pointers.
struct OpenBlas {
  void (*sgemm)(const char* transpose_a, const char* transpose_b, const int* m, const int* n, const int* k,
                const float* alpha, const void* a, const int* a_stride, const void* b, const int* b_stride,
                const float* beta, float* c, const int* c_stride);
  void (*sgemv)(const char* transpose, const int* m, const int* n, const float* alpha, const void* a,
                const int* a_stride, const void* x, const int* x_stride, const float* beta, float* y,
                const int* y_stride);
  // For the whole process. Returns the number from before.
  int (*set_threads)(int);
} openblas;

// Matrices are row-major. All are null where oneDNN is not used.
struct OneDnn {
  using Gemm = int(char transpose_a, char transpose_b, int64_t m, int64_t n, int64_t k, float alpha, const void* a,
                   int64_t a_stride, const void* b, int64_t b_stride, float beta, float* c, int64_t c_stride);
  Gemm *of_float32, *of_bfloat16;
  // OpenMP's, for the calling thread alone.
  int (*get_threads)();
  void (*set_threads)(int);
} onednn;

// While one exists on a thread, the libraries start no others for it. After the last, they are as they were found.
class SingleThreaded {
 public:
  SingleThreaded() {
    if (onednn.set_threads) onednn_before_ = onednn.get_threads(), onednn.set_threads(1);
    std::lock_guard lock(mutex_);
    if (users_++ == 0) openblas_before_ = openblas.set_threads(1);
  }
  ~SingleThreaded() {
    if (onednn_before_) onednn.set_threads(onednn_before_);
    std::lock_guard lock(mutex_);
    if (--users_ == 0) openblas.set_threads(openblas_before_);
  }

 private:
  int onednn_before_ = 0;
  static inline std::mutex mutex_;
  static inline int users_ = 0, openblas_before_ = 0;
};

#if defined(__x86_64__) && defined(__GLIBC__)
#define SFT_WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define SFT_WIDEST_VECTORS
#endif

SFT_WIDEST_VECTORS void Widen(const void* from, void* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    uint16_t half;
    std::memcpy(&half, static_cast<const char*>(from) + 2 * i, 2);
    const uint32_t bits = uint32_t{half} << 16;
    std::memcpy(static_cast<char*>(to) + 4 * i, &bits, 4);
  }
}

// Rounds weights to bfloat16 with dither. Published weights are bfloat16 values, so rounding to the nearest would hide
// all of training's first updates. Dithered, a share of them rounds away, and a product shows the updates on average.
// Each value's threshold follows from its place in its matrix: `from` is at `place`.
SFT_WIDEST_VECTORS void Narrow(const void* from, void* to, int64_t count, uint32_t place) {
  constexpr uint32_t kGoldenRatio = 0x9e3779b9;  // Its multiples spread evenly.
  uint32_t threshold = place * kGoldenRatio;
  for (int64_t i = 0; i < count; ++i, threshold += kGoldenRatio) {
    uint32_t bits;
    std::memcpy(&bits, static_cast<const char*>(from) + 4 * i, 4);
    const uint32_t rounded = bits + (threshold >> 16);
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;  // Its bits could carry over into a zero's.
    const uint16_t half = (is_nan ? 0x7fc00000 : rounded) >> 16;
    std::memcpy(static_cast<char*>(to) + 2 * i, &half, 2);
  }
}

// [rows, columns] with rows `stride` apart, to a dense float32 [columns, rows]. Both sizes are multiples of 4.
template <typename Element>
void CopyTransposed(const Element* from, int64_t rows, int64_t columns, int64_t stride, float* to) {
  constexpr int64_t kLine = 16;  // So many rows fill a cache line of the result.
  for (int64_t first = 0; first < rows; first += kLine) {
    for (int64_t j = 0; j < columns; j += 4) {
      for (int64_t i = first; i < std::min(first + kLine, rows); i += 4) {
        TransposeFour(from + i * stride + j, stride, to + j * rows + i, rows);
      }
    }
  }
}

// A row-major factor, or the transpose of one.
struct Factor {
  const void* data;
  int64_t stride;
  bool is_transposed, is_bfloat16 = false;

  Factor Transposed() const { return {data, stride, !is_transposed, is_bfloat16}; }

  // The part of `rows` x `columns` from (row, column) on. `copy` holds it if it had to be converted.
  Factor Part(int64_t row, int64_t column, int64_t rows, int64_t columns, bool in_bfloat16,
              std::vector<float>& copy) const {
    if (is_transposed) std::swap(row, column), std::swap(rows, columns);
    const int64_t size = is_bfloat16 ? 2 : 4, new_size = in_bfloat16 ? 2 : 4;
    const char* first = static_cast<const char*>(data) + (row * stride + column) * size;
    if (size == new_size) return {first, stride, is_transposed, is_bfloat16};
    copy.resize(std::max<size_t>(copy.size(), (rows * columns * new_size + 3) / 4));
    char* converted = reinterpret_cast<char*>(copy.data());
    for (int64_t i = 0; i < rows; ++i) {
      const char* from = first + i * stride * size;
      if (in_bfloat16) Narrow(from, converted + i * columns * new_size, columns, (row + i) * stride + column);
      else Widen(from, converted + i * columns * new_size, columns);
    }
    return {converted, columns, is_transposed, in_bfloat16};
  }

  // Such a part of a transposed factor, as a plain float32 matrix in `copy`. Its sizes are multiples of 4.
  Factor PlainPart(int64_t row, int64_t column, int64_t rows, int64_t columns, std::vector<float>& copy) const {
    copy.resize(std::max<size_t>(copy.size(), rows * columns));
    const int64_t first = column * stride + row;
    if (is_bfloat16) CopyTransposed(static_cast<const uint16_t*>(data) + first, columns, rows, stride, copy.data());
    else CopyTransposed(static_cast<const float*>(data) + first, columns, rows, stride, copy.data());
    return {copy.data(), columns, false};
  }
};

// c = a b + beta c, for factors of one type. Only oneDNN takes bfloat16, and it takes up to twice as long
// over a thin product.
void Multiply(int m, int n, int k, const Factor& a, const Factor& b, float beta, float* c, int c_stride, bool is_thin) {
  const float one = 1;
  const int a_stride = a.stride, b_stride = b.stride, contiguous = 1;
  const char *a_form = a.is_transposed ? "T" : "N", *b_form = b.is_transposed ? "T" : "N";
  if (m == 1 && !a.is_transposed && b.is_transposed && !a.is_bfloat16) {
    return openblas.sgemv("T", &k, &n, &one, b.data, &b_stride, a.data, &contiguous, &beta, c, &contiguous);
  }
  if (a.is_bfloat16 || (onednn.of_float32 && !is_thin)) {
    OneDnn::Gemm* gemm = a.is_bfloat16 ? onednn.of_bfloat16 : onednn.of_float32;
    // It fails only for want of memory, at which OpenBLAS ends the process too.
    if (gemm(*a_form, *b_form, m, n, k, one, a.data, a_stride, b.data, b_stride, beta, c, c_stride)) std::abort();
    return;
  }
  // Row-major matrices are the transposes of column-major ones, so b comes first.
  openblas.sgemm(b_form, a_form, &n, &m, &k, &one, b.data, &b_stride, a.data, &a_stride, &beta, c, &c_stride);
}

}  // namespace
}  // namespace sft
