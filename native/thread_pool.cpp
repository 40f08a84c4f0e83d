#include "thread_pool.h"

#include <algorithm>
#include <bit>

namespace headway {
namespace {

constexpr int kTeamSize = 16;
// A worker steals from no more teams than this, so its cost in a job does not grow with the pool.
constexpr int kTeamsInReach = 4;

// Longer than the usual wait for a sibling's last task, far shorter than a scheduler's time slice.
constexpr std::chrono::microseconds kSpinTime{200};
// With more threads than CPUs, the one that is waited for may need this CPU. Workers then yield at
// once. The caller spins a little, since no job can start until it has its CPU again.
constexpr std::chrono::microseconds kCrowdedSpinTime{20};

// Half of a small second-level cache.
constexpr size_t kMostAhead = 256 << 10;

// In a run's bounds, where it cannot be confused with that of another job.
constexpr uint64_t kOwnerOnly = uint64_t{1} << 63;

}  // namespace

ThreadPool::ThreadPool(const std::vector<Place>& places)
    : shares_(places), affinity_(places), runs_(places.size()) {
  form_teams();
  try {
    for (int thread = 1; thread < size(); ++thread) {
      workers_.emplace_back([this, thread] { work(thread); });
      affinity_.add_worker(thread, workers_.back().native_handle());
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

void ThreadPool::form_teams() {
  const auto teams_in = [&](int node) {
    return ceil_div(shares_.threads_of(node).size(), kTeamSize);
  };
  int count = 0;
  for (int node = 0; node < shares_.nodes(); ++node) count += teams_in(node);
  teams_ = std::vector<Team>(count);
  for (int node = 0, index = 0; node < shares_.nodes(); ++node) {
    for (int part = 0; part < teams_in(node); ++part, ++index) {
      teams_[index].members = shares_.threads_of(node).part(teams_in(node), part);
      teams_[index].node = node;
      team_of_.resize(teams_[index].members.end, index);
    }
  }
  for (int index = 0; index < count; ++index) {
    Team& team = teams_[index];
    for (int step = 0; step < count; ++step) team.neighbours.push_back((index + step) % count);
    std::stable_partition(team.neighbours.begin(), team.neighbours.end(),
                          [&](int other) { return teams_[other].node == team.node; });
  }
}

void ThreadPool::trace(int threads) {
  traced_shares_.reset();
  trace_.jobs.clear();
  trace_.task_seconds.clear();
  if (threads != 0) traced_shares_.emplace(anywhere(threads));
}

void ThreadPool::run(std::span<const Range> runs, bool steals, const void* context, Call call) {
  if (traced_shares_) return run_traced(runs, context, call);
  run_together(runs, steals, context, call);
}

void ThreadPool::run_together(std::span<const Range> runs, bool steals, const void* context,
                              Call call) {
  if (size() == 1) {
    for (int task = runs[0].first; task < runs[0].end; ++task) call(context, task, 0, 0);
    return;
  }
  context_ = context;
  call_ = call;
  resting_.store(false, std::memory_order_relaxed);
  for (Team& team : teams_) {
    const auto [first, end] = team.members;
    uint32_t open = 0;
    int tasks = 0;
    for (int thread = first; thread < end; ++thread) {
      open |= uint32_t{runs[thread].size() > 0} << (thread - first);
      tasks += runs[thread].size();
    }
    team.open.store(open, std::memory_order_relaxed);
    team.unfinished.store(tasks, std::memory_order_relaxed);
    for (int thread = first; thread < end; ++thread) {
      const uint64_t bounds = static_cast<uint64_t>(runs[thread].end) << 32 | runs[thread].first;
      runs_[thread].bounds.store(bounds | (steals ? 0 : kOwnerOnly), std::memory_order_release);
    }
  }
  ++job_;
  started_.notify();
  drain(0);
  join();
}

// A worker stands in for all the others, so that the caller's cache holds what it would with them.
void ThreadPool::run_traced(std::span<const Range> runs, const void* context, Call call) {
  using Clock = std::chrono::steady_clock;
  const auto seconds_since = [](Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  const Clock::time_point job_start = Clock::now();
  const int first_task = static_cast<int>(trace_.task_seconds.size());
  const auto run_timed = [&](int first_owner, int end_owner, int thread) {
    for (int owner = first_owner; owner < end_owner; ++owner) {
      for (int task = runs[owner].first; task < runs[owner].end; ++task) {
        const Clock::time_point start = Clock::now();
        call(context, task, owner, thread);
        trace_.task_seconds.push_back(static_cast<float>(seconds_since(start)));
      }
    }
  };
  const auto others = [&](int, int, int thread) { run_timed(1, std::ssize(runs), thread); };
  std::vector<Range> one_task(size());
  one_task[std::min(1, size() - 1)] = {0, 1};
  run_together(one_task, /*steals=*/false, &others, &call_body<decltype(others)>);
  run_timed(0, 1, 0);
  const Range tasks{first_task, static_cast<int>(trace_.task_seconds.size())};
  trace_.jobs.push_back({tasks, seconds_since(job_start)});
}

void ThreadPool::join() {
  const auto done = [this] {
    return std::all_of(teams_.begin(), teams_.end(), [](Team& team) { return !team.unfinished; });
  };
  Affinity::Watch watch;
  int borrower = 0;
  const auto keeps_core = [&] { return (borrower = affinity_.lend_core(watch)) == 0; };
  if (wait_awake(affinity_.crowded() ? kCrowdedSpinTime : kSpinTime, done, keeps_core)) return;
  finished_.sleep_until(done);
  if (borrower) affinity_.send_home(borrower);
}

// Returns how many tasks it did.
int ThreadPool::drain_run(Team& team, int owner, int thread) {
  // A slower thief leaves what the owner would finish sooner. The caller must take anything.
  const float least = thread == 0 ? 1 : shares_.speed(owner) / shares_.speed(thread);
  std::atomic<uint64_t>& bounds = runs_[owner].bounds;
  int done = 0;
  for (uint64_t seen = bounds.load(std::memory_order_relaxed);;) {
    const int task = static_cast<int>(seen & 0xffffffff);
    const int left = static_cast<int>((seen & ~kOwnerOnly) >> 32) - task;
    if (left < least || (seen & kOwnerOnly && owner != thread)) return done;
    if (!bounds.compare_exchange_weak(seen, seen + 1)) continue;
    // A claimed task keeps its job open, so the team's bits, call_ and context_ are that job's.
    if (left == 1) team.open.fetch_and(~(1u << (owner - team.members.first)));
    call_(context_, task, owner, thread);
    ++done;
    seen = bounds.load(std::memory_order_relaxed);
  }
}

void ThreadPool::drain(int thread) {
  Team& own = teams_[team_of_[thread]];
  const int seat = thread - own.members.first, teams = static_cast<int>(teams_.size());
  int done = drain_run(own, thread, thread);
  for (int step = 0; step < (thread == 0 ? teams : std::min(teams, kTeamsInReach)); ++step) {
    Team& team = teams_[own.neighbours[step]];
    for (uint32_t untried = ~0u; (untried &= team.open.load(std::memory_order_relaxed));) {
      // Each thief starts after its own seat, so that thieves spread over the runs.
      const int member = (seat + std::countr_zero(std::rotr(untried, seat))) % 32;
      untried &= ~(1u << member);
      done += drain_run(team, team.members.first + member, thread);
    }
    if (done && team.unfinished.fetch_sub(done) == done) finished_.notify();
    done = 0;
  }
}

void ThreadPool::fetch_until_next_job(Run& run, uint64_t seen) {
  const auto start = reinterpret_cast<uintptr_t>(run.ahead.exchange(nullptr));
  const size_t bytes = std::min(run.ahead_bytes.load(std::memory_order_relaxed), kMostAhead);
  for (size_t at = 0; at < bytes && job_.load(std::memory_order_relaxed) == seen;
       at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + at), 0, 2);
  }
}

void ThreadPool::work(int thread) {
  const auto spin_time = affinity_.crowded() ? std::chrono::microseconds{0} : kSpinTime;
  for (uint64_t seen = 0;;) {
    const auto started = [&] { return job_ != seen; };
    const auto fetch_or_start = [&] {
      if (runs_[thread].ahead.load(std::memory_order_relaxed))
        fetch_until_next_job(runs_[thread], seen);
      return started();
    };
    Affinity::Watch watch;
    const auto stay_awake = [&] {
      if (!finished_.has_sleepers()) affinity_.watch_caller(thread, watch);
      return !resting_.load(std::memory_order_relaxed);
    };
    if (!wait_awake(spin_time, fetch_or_start, stay_awake)) started_.sleep_until(started);
    seen = job_;
    if (stopping_) return;
    affinity_.start_work(thread);
    drain(thread);
    affinity_.end_work(thread);
  }
}

}  // namespace headway
