// Prints this machine's limits on THREADS threads: bytes read a second, then int8 and 16-bit
// operations a second. Build with -march=native.
#include <chrono>
#include <cstdio>
#include <thread>

#include "isa/target.h"
#include "memory.h"

#if defined(__AVX512BF16__)
#define HEADWAY_PAIR_DOT
#elif defined(__AVXVNNI__)
#define HEADWAY_VNNI
#endif
#if defined(__AVX512VNNI__)
#include "simd/avx512.h"
#elif defined(__AVX2__)
#include "simd/avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif

#include "kernels/tile.h"

using namespace headway;

namespace {

constexpr size_t kBytes = size_t{1} << 30;
constexpr int kRounds = 10'000'000, kChains = 12;
volatile float sink;

template <class Body>
double best_seconds(int threads, const Body& body) {
  double best = 1e9;
  for (int attempt = 0; attempt < 9; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> workers;
    for (int thread = 0; thread < threads; ++thread) workers.emplace_back(body, thread);
    for (std::thread& worker : workers) worker.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  return best;
}

// A core reads fastest from some number of streams at once, which depends on its prefetcher.
double bandwidth(int threads, const std::byte* memory, int streams) {
  const size_t length = kBytes / threads / streams / kCacheLine * kCacheLine - 4160;
  return length * threads * streams / best_seconds(threads, [&](int thread) {
           const std::byte* first = memory + thread * streams * length;
           Ints sum{};
           for (size_t at = 0; at < length; at += kCacheLine) {
             for (int stream = 0; stream < streams; ++stream) {
               __builtin_prefetch(first + stream * length + at + 4096, 0, 2);
               sum += load<Ints>(first + stream * length + at);
             }
           }
           sink = sum[0];
         });
}

template <class Dot>
double peak(int threads, const std::byte* memory) {
  const double operations = 2.0 * kLanes * Dot::kDepth / Dot::kPhases * kChains * kRounds;
  return threads * operations / best_seconds(threads, [&](int) {
           const auto operand = Dot::weights(memory, 0);
           typename Dot::Sum sums[kChains];
           std::memcpy(sums, memory, sizeof sums);
           for (int round = 0; round < kRounds; ++round) {
             HEADWAY_UNROLL
             for (int i = 0; i < kChains; ++i) sums[i] = Dot::add(sums[i], operand, operand);
           }
           HEADWAY_UNROLL
           for (int i = 0; i < kChains; ++i) sink = sums[i][0];
         });
}

}  // namespace

int main(int, char** arguments) {
  const int threads = std::stoi(arguments[1]);
  const Mapping memory(kBytes);
  std::memset(memory.data(), 0x3c, kBytes);
  double fastest = 0;
  for (int streams : {1, 2, 4}) {
    fastest = std::max(fastest, bandwidth(threads, memory.data(), streams));
  }
  std::printf("%g %g %g\n", fastest, peak<Int8Dot>(threads, memory.data()),
              peak<Bf16Dot>(threads, memory.data()));
}
