// Transposing 4 x 4 values, with vectors that every CPU has.
#pragma once

#include <cstdint>
#include <cstring>

namespace sft {
namespace {

typedef float Four __attribute__((vector_size(16)));

inline Four LoadFour(const float* from) {
  Four x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline Four LoadFour(const uint16_t* bfloat16) {
  typedef uint16_t Halves __attribute__((vector_size(8)));
  typedef uint32_t Bits __attribute__((vector_size(16)));
  Halves x;
  std::memcpy(&x, bfloat16, sizeof x);
  return (Four)(__builtin_convertvector(x, Bits) << 16);
}

// The strides are the distances between rows.
template <typename Element>
__attribute__((always_inline)) inline void TransposeFour(const Element* from, int64_t from_stride, float* to,
                                                         int64_t to_stride) {
  const Four a = LoadFour(from), b = LoadFour(from + from_stride);
  const Four c = LoadFour(from + 2 * from_stride), d = LoadFour(from + 3 * from_stride);
  const Four ab[] = {{a[0], b[0], a[1], b[1]}, {a[2], b[2], a[3], b[3]}};
  const Four cd[] = {{c[0], d[0], c[1], d[1]}, {c[2], d[2], c[3], d[3]}};
  for (int half = 0; half < 2; ++half) {
    const Four even = {ab[half][0], ab[half][1], cd[half][0], cd[half][1]};
    const Four odd = {ab[half][2], ab[half][3], cd[half][2], cd[half][3]};
    std::memcpy(to + 2 * half * to_stride, &even, sizeof even);
    std::memcpy(to + (2 * half + 1) * to_stride, &odd, sizeof odd);
  }
}

}  // namespace
}  // namespace sft
