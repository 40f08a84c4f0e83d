// Where each thread runs, and so how much of a job it starts with.
#pragma once

#include <vector>

#include "base.h"

namespace headway {

// Its fields are those of `Place` in backends/cpu/topology.py, which describes them.
struct Place {
  std::vector<int> cpus = {};
  int node = 0;
  float speed = 1;
  bool pinned = false;
};

// Places for threads that are all alike, and may run anywhere.
std::vector<Place> anywhere(int threads);

// Divides work among NUMA nodes and their threads, in proportion to the threads' speeds.
class Shares {
 public:
  // The threads of a node must be consecutive. Nodes are numbered here in that order.
  explicit Shares(const std::vector<Place>& places);

  int threads() const { return static_cast<int>(threads_.size()); }
  int nodes() const { return static_cast<int>(nodes_.size()); }
  Range threads_of(int node) const { return nodes_[node].threads; }
  float speed(int thread) const { return threads_[thread].speed; }

  // A node's part of `count` things, such as the panels of a matrix.
  Range part_of(int node, int count) const {
    const auto point = [&](double fraction) { return static_cast<int>(count * fraction + 0.5); };
    return {node == 0 ? 0 : point(nodes_[node - 1].end), point(nodes_[node].end)};
  }

  // Divides a node's work among its threads, from the last to the first. `start(thread, wanted,
  // rounding)` starts a thread near `wanted`, where the work can be cut, and returns that point. It
  // rounds down after adding `rounding` of a piece, so a slow thread never gets over its share.
  template <class Start>
  void divide(int node, double work, const Start& start) const {
    const auto [first, end] = threads_of(node);
    for (int thread = end - 1; thread >= first; --thread) {
      const Thread& own = threads_[thread];
      work = start(thread, work * own.left_to_others, own.speed < 1 ? 0.999 : 0.5);
    }
  }

  // Gives each thread a run of equal tasks.
  void divide_tasks(int tasks, std::vector<Range>& runs) const;

 private:
  struct Thread {
    float speed;            // The fastest have 1.
    double left_to_others;  // Of what it and the node's earlier threads do together.
  };
  struct Node {
    Range threads;
    double end;  // Where its part ends, from 0 to 1.
  };

  std::vector<Thread> threads_;
  std::vector<Node> nodes_;
};

}  // namespace headway
