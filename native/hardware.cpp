#include "hardware.h"

#include <chrono>

#include "kernels.h"
#include "memory.h"
#include "thread_pool.h"

namespace headway {
namespace {

// More than any last-level cache.
constexpr size_t kBytes = size_t{1} << 30;
constexpr int kRounds = 5'000'000;

// `body` returns the amount that one thread did.
template <class Body>
double best_rate(ThreadPool& pool, const Body& body) {
  std::vector<double> done(pool.size());
  double best = 0;
  for (int attempt = 0; attempt < 9; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    pool.for_each(pool.size(), [&](int task, int) { done[task] = body(task); });
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, done[0] * pool.size() / taken.count());
  }
  return best;
}

}  // namespace

std::array<double, 3> measure_hardware(const std::string& instruction_set,
                                       const std::vector<Place>& places) {
  const Kernels& kernels = kernels_for(instruction_set);
  ThreadPool pool(places);
  const ThreadPool::Visit visit(pool);
  const int threads = pool.size();
  const Mapping memory(kBytes);
  const size_t share = kBytes / threads / kCacheLine * kCacheLine;
  pool.for_each(threads,
                [&](int task, int) { std::memset(memory.data() + task * share, 0x3c, share); });
  double bandwidth = 0;
  // A core reads fastest from some number of streams at once, which depends on its prefetcher.
  for (int streams : {1, 2, 4}) {
    const auto read = [&](int task) {
      return kernels.read_memory(memory.data() + task * share, share, streams);
    };
    bandwidth = std::max(bandwidth, best_rate(pool, read));
  }
  const auto peak = [&](Format format) {
    return best_rate(pool, [&](int) { return kernels.spin(format, memory.data(), kRounds); });
  };
  return {bandwidth, peak(Format::int8), peak(Format::bf16)};
}

}  // namespace headway
