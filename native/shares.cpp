#include "shares.h"

#include <algorithm>
#include <set>

namespace headway {
namespace {

void require_thread_count(int64_t threads) {
  require(threads >= 1 && threads <= 1024, "the thread count must be from 1 to 1024");
}

}  // namespace

std::vector<Place> anywhere(int threads) {
  require_thread_count(threads);
  return std::vector<Place>(threads);
}

Shares::Shares(const std::vector<Place>& places) {
  require_thread_count(std::ssize(places));
  std::set<int> seen;
  double total = 0, before_node = 0;
  for (int thread = 0; thread < std::ssize(places); ++thread) {
    const Place& place = places[thread];
    require(place.speed >= 0.01f && place.speed <= 1, "a thread's speed must be from 0.01 to 1");
    for (int cpu : place.cpus) require(cpu >= 0, "a CPU's number is negative");
    if (thread == 0 || place.node != places[thread - 1].node) {
      require(seen.insert(place.node).second, "the threads of a node must be consecutive");
      nodes_.push_back({{thread, thread}, 0});
      before_node = total;
    }
    const double earlier = total - before_node;
    threads_.push_back({place.speed, earlier / (earlier + place.speed)});
    total += place.speed;
    nodes_.back().threads.end = thread + 1;
    nodes_.back().end = total;
  }
  for (Node& node : nodes_) node.end /= total;
}

void Shares::divide_tasks(int tasks, std::vector<Range>& runs) const {
  runs.resize(threads());
  for (int node = 0; node < nodes(); ++node) {
    const Range part = part_of(node, tasks);
    int end = part.end;
    divide(node, part.size(), [&](int thread, double wanted, double rounding) {
      const int before = static_cast<int>(wanted + rounding);
      runs[thread] = {part.first + before, end};
      end = part.first + before;
      return before;
    });
  }
}

}  // namespace headway
