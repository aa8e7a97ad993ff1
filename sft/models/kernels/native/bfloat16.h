// Multiply of vectors.h with its factors rounded to bfloat16, by AVX-512's instruction that takes two terms of a sum at
// once. Both factors are first copied as pairs: 32 bits hold the values of two neighbouring depths.

// Two rows' values side by side. The second row is zeros if it is null.
TARGET inline __m512i Pairs(const float* even, const float* odd) {
  const __m512i order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6, 21,
                                         5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  return _mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh(odd ? Load(odd) : Floats{}, Load(even)));
}

// [depth, width] with rows `stride` apart, to pairs of [depth / 2, width].
TARGET inline void PairRows(const float* from, int depth, int width, int stride, int32_t* to) {
  for (int t = 0; t < depth; t += 2, from += 2 * stride) {
    for (int i = 0; i < width; i += kLanes, to += kLanes) {
      _mm512_storeu_si512(to, Pairs(from + i, t + 1 < depth ? from + stride + i : nullptr));
    }
  }
}

// [rows, depth] with rows `stride` apart, to pairs of [rows, stride / 2]. Values past the depth become zeros.
TARGET inline void PairColumns(const float* from, int rows, int depth, int stride, int32_t* to) {
  for (int t = 0; t < depth; t += 2 * kLanes) {
    const uint32_t used = depth - t >= 2 * kLanes ? ~0u : (1u << (depth - t)) - 1;
    for (int at = t; at < rows * stride; at += stride) {
      const __m512bh pairs = _mm512_maskz_cvtne2ps_pbh(used, Load(from + at + kLanes), Load(from + at));
      _mm512_storeu_si512(to + at / 2, (__m512i)pairs);
    }
  }
}

// Either `a_row` or `a_column` is 1, and the other a multiple of 32. `pairs` has room for the copies of both factors.
template <bool kAccumulate>
TARGET void MultiplyInBfloat16(int rows, int depth, int columns, const float* a, int a_row, int a_column,
                               const float* b, float* c, int32_t* pairs) {
  constexpr int kRows = Sums::kRows;
  const int steps = (depth + 1) / 2;
  int32_t *b_pairs = pairs, *a_pairs = pairs + steps * columns;
  PairRows(b, depth, columns, columns, b_pairs);
  if (a_column == 1) {
    PairColumns(a, (rows + kRows - 1) / kRows * kRows, depth, a_row, a_pairs);
    a_row /= 2;
  } else {
    PairRows(a, depth, a_column, a_column, a_pairs);
  }
  for (int row = 0; row < rows; row += kRows) {
    for (int column = 0; column < columns; column += 2 * kLanes) {
      Sums sums(c + row * columns + column, columns, kAccumulate);
      const int32_t *from_a = a_pairs + row * a_row, *from_b = b_pairs + column;
      for (int t = 0; t < steps; ++t, from_a += a_column, from_b += columns) {
        const __m512bh b_left = (__m512bh)Load<Ints>(from_b), b_right = (__m512bh)Load<Ints>(from_b + kLanes);
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          const __m512bh pair = (__m512bh)_mm512_set1_epi32(from_a[i * a_row]);
          sums.left[i] = _mm512_dpbf16_ps(sums.left[i], pair, b_left);
          sums.right[i] = _mm512_dpbf16_ps(sums.right[i], pair, b_right);
        }
      }
      sums.WriteBack();
    }
  }
}
