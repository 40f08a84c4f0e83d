#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "base.h"

namespace headway {

// Persistent workers that help the calling thread through numbered tasks.
//
// Each thread starts on a contiguous run of tasks, which keeps its prefetches useful, and then
// steals from the ends of the others' runs. A job ends when its tasks are done, not when every
// worker has turned up, so a worker that has lost its core holds nobody back.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(runs_.size()); }

  // Calls body(task, thread) for each task. The body must not throw.
  template <class Body>
  void for_each(int tasks, const Body& body) {
    if (tasks <= 1 || size() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    run(tasks, &body, [](const void* context, int task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

  // Sends the workers to sleep at once, leaving their cores to other threads.
  void rest() { resting_.store(true, std::memory_order_relaxed); }

 private:
  using Call = void (*)(const void* context, int task, int thread);

  struct alignas(kCacheLine) Run {
    std::atomic<uint64_t> bounds{0};  // The next task in the low half, the end in the high half.
  };

  // Lets threads wait for a condition on atomics: spinning first, then asleep.
  class Signal {
   public:
    template <class Ready>
    void wait(const Ready& ready, const std::atomic<bool>& skip_spinning);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable wake_;
  };

  void run(int tasks, const void* context, Call call);
  int claim(int owner, bool from_front);
  void drain(int thread);
  void work(int thread);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  alignas(kCacheLine) std::atomic<uint64_t> job_{0};
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> resting_{true};
  std::atomic<bool> stopping_{false};
  alignas(kCacheLine) std::atomic<int> unfinished_{0};
  alignas(kCacheLine) Signal started_;
  Signal finished_;
};

}  // namespace headway
