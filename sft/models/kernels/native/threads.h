// Running the items of one FFI call on XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "xla/ffi/api/ffi.h"

namespace sft {

namespace ffi = xla::ffi;

// A call's items of work, which threads take in turn. It is done when its items are, so it never waits for a thread
// that is blocked elsewhere, as in a collective of simulated devices.
template <typename Problem>
struct Job {
  Job(Problem problem, int64_t items) : problem(std::move(problem)), items(items), done(items) {}

  // Calls `work` with each item that no other thread has taken.
  template <typename Work>
  void TakeItems(Work work) {
    for (int64_t item = next++; item < items; item = next++) {
      work(item);
      done.CountDown();
    }
  }

  Problem problem;
  int64_t items;
  ffi::CountDownPromise done;
  std::atomic<int64_t> next{0};
};

// Calls `work(job)` on this thread and on up to `threads - 1` others. There must be at least one item.
template <typename Problem, typename Work>
ffi::Future RunJob(ffi::ThreadPool& pool, int64_t threads, Problem problem, int64_t items, Work work) {
  auto job = std::make_shared<Job<Problem>>(std::move(problem), items);
  ffi::Future future(job->done);
  for (int64_t thread = 1; thread < std::min(threads, items); ++thread) pool.Schedule([job, work] { work(*job); });
  work(*job);
  return future;
}

}  // namespace sft
