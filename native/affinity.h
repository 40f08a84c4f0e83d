#pragma once

#include <atomic>
#include <mutex>

#include "shares.h"
#include "system.h"

namespace headway {

// Keeps a pool's threads in their places, and rescues one that loses its core to another process.
//
// Such a thread would hold up its job for the rest of the other's time slice, while its siblings'
// cores idle. So the pool's caller lends its core to a worker that has stopped in mid-task. The
// caller itself is needed for every job, so if it stops, it trades cores with worker 1 for good.
class Affinity {
 public:
  // What a waiting thread remembers from one look at another to the next.
  struct Watch {
    int thread = -1;
    std::chrono::nanoseconds its_time{}, own_time{};
  };

  explicit Affinity(std::vector<Place> places);

  // Whether there are more threads than CPUs.
  bool crowded() const { return crowded_; }

  void add_worker(int thread, pthread_t handle);
  // The caller belongs to someone else, so it gets its own affinity back when it leaves.
  void caller_enters();
  void caller_leaves();

  // A worker calls these around its tasks.
  void start_work(int thread) { threads_[thread].busy.store(true, std::memory_order_relaxed); }
  void end_work(int thread);

  // For the caller as it waits. Returns a worker that now needs the caller's core, or else zero.
  int lend_core(Watch& watch);
  void send_home(int thread);
  // For each worker as it waits.
  void watch_caller(int thread, Watch& watch);

 private:
  struct alignas(kCacheLine) Thread {
    pthread_t handle{};
    std::atomic<int> home;  // An index of `places_`.
    std::atomic<bool> busy{false}, away{false};
  };

  const std::vector<int>& cpus_of(int thread) const { return places_[threads_[thread].home].cpus; }
  bool has_stopped(int thread, Watch& watch) const;

  std::vector<Place> places_;
  std::vector<Thread> threads_;
  bool crowded_, lends_, trades_;

  std::mutex caller_mutex_;  // Guards the next two, and the caller's handle and affinity.
  bool has_caller_ = false;
  std::vector<int> callers_own_cpus_;
};

}  // namespace headway
