#pragma once

#include <optional>
#include <span>
#include <utility>

#include "affinity.h"
#include "waiting.h"

namespace headway {

// Persistent workers that help the calling thread through numbered tasks.
//
// Each thread starts on a contiguous run of tasks, which keeps its prefetches useful and its reads
// on its own NUMA node, and then steals from the runs of a few teams nearby. A job ends when its
// tasks are done, not when every worker has turned up, so an absent worker holds nobody back.
class ThreadPool {
 public:
  struct Trace {
    struct Job {
      Range tasks;
      double seconds;
    };
    std::vector<Job> jobs;
    std::vector<float> task_seconds;
  };

  // Keeps the calling thread in its place for a series of jobs.
  class Visit {
   public:
    explicit Visit(ThreadPool& pool) : affinity_(pool.affinity_) { affinity_.caller_enters(); }
    Visit(const Visit&) = delete;
    ~Visit() { affinity_.caller_leaves(); }

   private:
    Affinity& affinity_;
  };

  // The caller has the first place.
  explicit ThreadPool(const std::vector<Place>& places);
  ~ThreadPool();

  int size() const { return shares_.threads(); }
  // What work should be cut for: the pool's own threads, unless it is tracing.
  const Shares& shares() const { return traced_shares_ ? *traced_shares_ : shares_; }

  // Calls body(task, thread) for each task. The body must not throw.
  template <class Body>
  void for_each(int tasks, const Body& body) {
    if (tasks <= 1) {
      if (tasks == 1) body(0, 0);
      return;
    }
    shares().divide_tasks(tasks, even_runs_);
    for_each_in(even_runs_, [&](int task, int, int thread) { body(task, thread); });
  }

  // Calls body(task, owner, thread) for each task of each run. Every thread owns one run.
  template <class Body>
  void for_each_in(std::span<const Range> runs, const Body& body, bool steals = true) {
    run(runs, steals, &body, &call_body<Body>);
  }

  // Has a worker pull memory into its cache while it waits for the next job.
  void fetch_ahead(int thread, std::span<const std::byte> memory) {
    runs_[thread].ahead_bytes.store(memory.size(), std::memory_order_relaxed);
    runs_[thread].ahead.store(memory.data(), std::memory_order_release);
  }
  bool is_tracing() const { return traced_shares_.has_value(); }

  // Sends the workers to sleep at once, for when no job will follow soon.
  void rest() { resting_.store(true, std::memory_order_relaxed); }

  // From now on work is cut for this many threads, but tasks run one at a time and are timed, so
  // that the times do not depend on the cores at hand. Zero ends that.
  void trace(int threads);
  const Trace& traced() const { return trace_; }

 private:
  using Call = void (*)(const void* context, int task, int owner, int thread);

  struct alignas(kCacheLine) Run {
    std::atomic<uint64_t> bounds{0};  // The next task in the low half, the end in the high half.
    std::atomic<const std::byte*> ahead{nullptr};
    std::atomic<size_t> ahead_bytes{0};
  };

  // A few threads of one node. No counter is shared more widely, so no cache line is fought over.
  struct alignas(kCacheLine) Team {
    std::atomic<uint32_t> open{0};  // A bit for each member whose run has unclaimed tasks.
    std::atomic<int> unfinished{0};
    alignas(kCacheLine) Range members;
    int node;
    std::vector<int> neighbours;  // Every team, nearest first.
  };

  template <class Body>
  static void call_body(const void* body, int task, int owner, int thread) {
    (*static_cast<const Body*>(body))(task, owner, thread);
  }

  void form_teams();
  void run(std::span<const Range> runs, bool steals, const void* context, Call call);
  void run_together(std::span<const Range> runs, bool steals, const void* context, Call call);
  void run_traced(std::span<const Range> runs, const void* context, Call call);
  void join();
  int drain_run(Team& team, int owner, int thread);
  void drain(int thread);
  void fetch_until_next_job(Run& run, uint64_t seen);
  void work(int thread);
  void stop();

  Shares shares_;
  Affinity affinity_;
  std::vector<Run> runs_;
  std::vector<Team> teams_;
  std::vector<int> team_of_;
  std::vector<std::thread> workers_;

  alignas(kCacheLine) std::vector<Range> even_runs_;
  std::optional<Shares> traced_shares_;
  Trace trace_;

  alignas(kCacheLine) std::atomic<uint64_t> job_{0};
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> resting_{true};
  std::atomic<bool> stopping_{false};
  alignas(kCacheLine) Signal started_;
  alignas(kCacheLine) Signal finished_;
};

}  // namespace headway
