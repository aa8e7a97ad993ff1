// Arithmetic on vectors of kLanes floats. instruction_sets.h includes this once for each set, which it names by TARGET.

typedef float Floats __attribute__((vector_size(4 * kLanes)));
// A comparison gives -1 where it holds, and 0 elsewhere.
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));

template <typename Vector = Floats, typename Element>
TARGET inline Vector Load(const Element* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

TARGET inline void Store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

TARGET inline Floats Where(Ints condition, Floats a, Floats b) { return condition ? a : b; }

// `b` if either is NaN.
TARGET inline Floats Max(Floats a, Floats b) { return a > b ? a : b; }

// Splits exp(x) into power * (1 + rest), for x up to about 0. It is 0 far below that, and NaN stays NaN.
TARGET inline void SplitExp(Floats x, Floats& power, Floats& rest) {
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves that number in the lowest bits.
  constexpr float kRounder = 12582912.0f, kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  x = Where(x < -80.0f, Floats{} - 88.0f, x);  // That rounds to an exponent of -127, whose bits are those of 0.
  Floats shifted = x * kLog2E + kRounder, whole = shifted - kRounder, r = x - whole * kLn2High - whole * kLn2Low;
  power = (Floats)(((Ints)shifted + 127) << 23);
  // Taylor's series of exp(r) - 1, which is exact to float32 for |r| <= ln(2) / 2.
  rest = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
  rest = r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * rest)));
}

TARGET inline Floats Exp(Floats x) {
  Floats power, rest;
  SplitExp(x, power, rest);
  return power * rest + power;
}

TARGET inline Floats Tanh(Floats x) {
  Ints is_negative = x < 0.0f;
  Floats power, rest;
  SplitExp(Where(is_negative, x, -x) * 2.0f, power, rest);
  Floats minus_one = power * rest + (power - 1.0f), ratio = minus_one / (minus_one + 2.0f);
  return Where(is_negative, ratio, -ratio);
}

// `from` is dense, and both of its sizes are multiples of 4.
TARGET inline void Transpose(const float* from, int rows, int columns, float* to) {
  for (int i = 0; i < rows; i += 4) {
    for (int j = 0; j < columns; j += 4) TransposeFour(from + i * columns + j, columns, to + j * rows + i, rows);
  }
}

// The sums of a product that stay in registers: kRows rows of two vectors each.
struct Sums {
  static constexpr int kRows = kLanes == 16 ? 8 : 4;

  // They begin as the values at `corner` if `accumulates`, and otherwise as zeros.
  TARGET Sums(float* corner, int stride, bool accumulates) : corner(corner), stride(stride) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      left[i] = accumulates ? Load(corner + i * stride) : Floats{};
      right[i] = accumulates ? Load(corner + i * stride + kLanes) : Floats{};
    }
  }

  TARGET void WriteBack() const {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      Store(corner + i * stride, left[i]);
      Store(corner + i * stride + kLanes, right[i]);
    }
  }

  float* corner;
  int stride;
  Floats left[kRows], right[kRows];
};

// c = a b, or c += a b. Element (i, t) of a is a[i * a_row + t * a_column]; b and c are dense and `columns` wide.
// `rows` is rounded up to Sums::kRows, for which the buffers have room.
template <bool kAccumulate>
TARGET void Multiply(int rows, int depth, int columns, const float* a, int a_row, int a_column, const float* b,
                     float* c) {
  for (int row = 0; row < rows; row += Sums::kRows) {
    for (int column = 0; column < columns; column += 2 * kLanes) {
      Sums sums(c + row * columns + column, columns, kAccumulate);
      const float *from_a = a + row * a_row, *from_b = b + column;
      for (int t = 0; t < depth; ++t, from_a += a_column, from_b += columns) {
        Floats b_left = Load(from_b), b_right = Load(from_b + kLanes);
#pragma GCC unroll 8
        for (int i = 0; i < Sums::kRows; ++i) {
          sums.left[i] += from_a[i * a_row] * b_left;
          sums.right[i] += from_a[i * a_row] * b_right;
        }
      }
      sums.WriteBack();
    }
  }
}
