#include "thread_pool.h"

#include <chrono>

namespace headway {
namespace {

// Longer than the usual wait for a sibling's last task, far shorter than a scheduler's time slice.
constexpr auto kSpinTime = std::chrono::microseconds(200);
constexpr int kMaxThreads = 1024;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Ready>
void ThreadPool::Signal::wait(const Ready& ready, const std::atomic<bool>& skip_spinning) {
  if (ready()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 32; ++spin) {
      if (ready()) return;
      relax();
    }
  } while (!skip_spinning.load(std::memory_order_relaxed) &&
           std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, ready);
  --sleepers_;
}

void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  // Taking the lock waits out a sleeper that is between its last check and its sleep.
  mutex_.lock();
  mutex_.unlock();
  wake_.notify_all();
}

ThreadPool::ThreadPool(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "the thread count must be from 1 to 1024");
  runs_ = std::vector<Run>(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { work(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++job_;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int tasks, const void* context, Call call) {
  context_ = context;
  call_ = call;
  resting_.store(false, std::memory_order_relaxed);
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < size(); ++thread) {
    const uint64_t begin = split_point(tasks, size(), thread);
    const uint64_t end = split_point(tasks, size(), thread + 1);
    runs_[thread].bounds.store(end << 32 | begin, std::memory_order_release);
  }
  ++job_;
  started_.notify();
  drain(0);
  finished_.wait([this] { return unfinished_ == 0; }, resting_);
}

int ThreadPool::claim(int owner, bool from_front) {
  std::atomic<uint64_t>& bounds = runs_[owner].bounds;
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  for (;;) {
    const int next = static_cast<int>(seen & 0xffffffff), end = static_cast<int>(seen >> 32);
    if (next >= end) return -1;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (bounds.compare_exchange_weak(seen, rest)) return from_front ? next : end - 1;
  }
}

void ThreadPool::drain(int thread) {
  int done = 0;
  for (int offset = 0; offset < size(); ++offset) {
    // A claimed task keeps its job open, so call_ and context_ are that job's.
    for (int task; (task = claim((thread + offset) % size(), offset == 0)) >= 0; ++done) {
      call_(context_, task, thread);
    }
  }
  if (done && unfinished_.fetch_sub(done) == done) finished_.notify();
}

void ThreadPool::work(int thread) {
  for (uint64_t seen = 0;;) {
    started_.wait([&] { return job_ != seen; }, resting_);
    seen = job_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace headway
