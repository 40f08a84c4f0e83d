#pragma once

#include <span>

#include "kernels.h"
#include "shares.h"

namespace headway {

// How a job's products are cut into tasks. The cut never changes a result.
//
// A task is one panel for one band of rows. Each NUMA node takes its own panels of every matrix,
// and each thread an equal stretch of its node's work. Where two stretches meet within a task, both
// threads do a part of it: a slice of its rows or, if those are few, some strips of its outputs.
class ProductPlan {
 public:
  struct Task {
    int product;
    int panel;
    Range rows;
    Range strips;  // Empty for the whole panel.
  };

  // Products with up to this many rows are never cut by rows.
  static constexpr int kStripRows = 4;

  // `strips` is how many a panel has.
  void cut(std::span<const Product> products, const Shares& shares, int strips);

  std::span<const Range> runs() const { return runs_; }
  Task task(int index, int owner) const;

 private:
  // One node's panels of one product.
  struct Piece {
    int product;
    int rows;
    Range panels;
    int bands;
    int parts;  // That each task can be cut into.
    int first_task;
    double work_before;  // Within its node.
    double task_work;
  };
  struct Point {
    int task;
    int part;
  };

  std::vector<Piece> pieces_;
  std::vector<Point> starts_;  // For each thread, and then the end.
  std::vector<Range> runs_;
};

}  // namespace headway
