#include "affinity.h"

#include <algorithm>
#include <set>
#include <utility>

namespace headway {

Affinity::Affinity(std::vector<Place> places)
    : places_(std::move(places)), threads_(places_.size()) {
  std::set<int> cpus;
  for (int thread = 0; thread < std::ssize(places_); ++thread) {
    threads_[thread].home = thread;
    cpus.insert(places_[thread].cpus.begin(), places_[thread].cpus.end());
  }
  crowded_ = places_.size() > (cpus.empty() ? system::allowed_cpus().size() : cpus.size());
  lends_ = places_.size() > 1 &&
           std::all_of(places_.begin(), places_.end(), [](auto& place) { return place.pinned; });
  trades_ = lends_ && places_[0].node == places_[1].node && places_[0].speed == places_[1].speed;
}

void Affinity::add_worker(int thread, pthread_t handle) {
  threads_[thread].handle = handle;
  send_home(thread);
}

void Affinity::caller_enters() {
  if (cpus_of(0).empty()) return;
  const std::lock_guard lock(caller_mutex_);
  has_caller_ = true;
  callers_own_cpus_ = system::allowed_cpus();
  threads_[0].handle = pthread_self();
  send_home(0);
}

void Affinity::caller_leaves() {
  const std::lock_guard lock(caller_mutex_);
  if (std::exchange(has_caller_, false)) {
    system::set_allowed_cpus(pthread_self(), callers_own_cpus_);
  }
}

void Affinity::end_work(int thread) {
  threads_[thread].busy.store(false, std::memory_order_relaxed);
  if (threads_[thread].away) send_home(thread);
}

void Affinity::send_home(int thread) {
  threads_[thread].away = false;
  system::set_allowed_cpus(threads_[thread].handle, cpus_of(thread));
}

// The watcher's own clock is the measure, so that where clocks are coarse nobody seems to stop.
bool Affinity::has_stopped(int thread, Watch& watch) const {
  const Watch now{thread, system::cpu_time(threads_[thread].handle),
                  system::cpu_time(pthread_self())};
  const Watch last = std::exchange(watch, now);
  return last.thread == thread && now.its_time == last.its_time && now.own_time > last.own_time;
}

int Affinity::lend_core(Watch& watch) {
  if (!lends_) return 0;
  for (int thread = std::max(1, watch.thread); thread < std::ssize(threads_); ++thread) {
    if (!threads_[thread].busy.load(std::memory_order_relaxed)) continue;
    if (!has_stopped(thread, watch)) return 0;
    threads_[thread].away = true;
    system::set_allowed_cpus(threads_[thread].handle, cpus_of(0));
    return thread;
  }
  watch = {};
  return 0;
}

void Affinity::watch_caller(int thread, Watch& watch) {
  if (thread != 1 || !trades_) return;
  {
    const std::unique_lock lock(caller_mutex_, std::try_to_lock);
    if (!lock || !has_caller_ || !has_stopped(0, watch)) return;
    threads_[0].home = threads_[1].home.exchange(threads_[0].home);
    send_home(0);
  }
  // This returns only when the contested core has room, so it must not hold the lock.
  send_home(1);
  watch = {};
}

}  // namespace headway
