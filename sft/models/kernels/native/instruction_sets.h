// Compiles the file that KERNEL names, which defines a class Worker, once for each set of vector instructions.

#include <cmath>
#include <cstring>
#include <utility>

#include "threads.h"
#include "transpose.h"

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 19)
#define COMPILES_BFLOAT16
#include <immintrin.h>
#endif

namespace sft {
namespace {

// Every CPU has vectors of four floats: SSE2, or NEON.
namespace baseline {
constexpr int kLanes = 4;
#define TARGET
#include "vectors.h"
#include KERNEL
#undef TARGET
}  // namespace baseline

#ifdef __x86_64__
namespace avx2 {
constexpr int kLanes = 8;
#define TARGET __attribute__((target("avx2,fma")))
#include "vectors.h"
#include KERNEL
#undef TARGET
}  // namespace avx2

namespace avx512 {
constexpr int kLanes = 16;
#define TARGET __attribute__((target("avx512f,avx512dq,fma")))
#include "vectors.h"
#include KERNEL
#undef TARGET
}  // namespace avx512
#endif

#ifdef COMPILES_BFLOAT16
namespace avx512_bfloat16 {
constexpr int kLanes = 16;
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512bf16,fma")))
#define HAS_BFLOAT16
#include "vectors.h"
#include "bfloat16.h"
#include KERNEL
#undef HAS_BFLOAT16
#undef TARGET
}  // namespace avx512_bfloat16
#endif

template <typename Worker, typename Problem>
void TakeItems(Job<Problem>& job) {
  Worker worker(job.problem);
  job.TakeItems([&](int64_t item) { worker.Run(item); });
}

// Runs a problem's items on XLA's threads, with the widest vectors that the CPU has, up to `most_lanes` floats.
template <typename Problem>
ffi::Future RunWorkers(ffi::ThreadPool& pool, Problem problem, int64_t items, int32_t most_lanes) {
  auto work = TakeItems<baseline::Worker, Problem>;
#ifdef __x86_64__
  if (most_lanes >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    work = TakeItems<avx2::Worker, Problem>;
  }
  if (most_lanes >= 16 && __builtin_cpu_supports("avx512dq")) work = TakeItems<avx512::Worker, Problem>;
#endif
#ifdef COMPILES_BFLOAT16
  if (most_lanes >= 16 && __builtin_cpu_supports("avx512bf16")) work = TakeItems<avx512_bfloat16::Worker, Problem>;
#endif
  return RunJob(pool, pool.num_threads(), std::move(problem), items, work);
}

}  // namespace
}  // namespace sft
