// How a thread waits for a condition on atomics: spinning, then yielding, then asleep.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace headway {

// Longer than a busy server takes between two steps. Any other thread can have the core meanwhile.
constexpr auto kAwakeTime = std::chrono::milliseconds(5);
constexpr auto kCheckInterval = std::chrono::microseconds(20);

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Yields once it has spun for `spin_time`. Returns false if it is time to sleep instead, or if
// `stay_awake`, which is asked at intervals, says so.
template <class Ready, class StayAwake>
bool wait_awake(std::chrono::microseconds spin_time, const Ready& ready,
                const StayAwake& stay_awake) {
  if (ready()) return true;
  const auto start = std::chrono::steady_clock::now();
  for (auto now = start, checked = start; now - start < kAwakeTime;) {
    const bool yields = now - start >= spin_time;
    if (yields) std::this_thread::yield();
    for (int spin = 0; spin < (yields ? 1 : 16); ++spin) {
      if (ready()) return true;
      relax();
    }
    now = std::chrono::steady_clock::now();
    if (now - checked < kCheckInterval) continue;
    if (!stay_awake()) break;
    checked = now;
  }
  return false;
}

class Signal {
 public:
  template <class Ready>
  void sleep_until(const Ready& ready) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  bool has_sleepers() const { return sleepers_ > 0; }

  void notify() {
    if (!has_sleepers()) return;
    // Taking the lock waits out a sleeper that is between its last check and its sleep.
    mutex_.lock();
    mutex_.unlock();
    wake_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace headway
