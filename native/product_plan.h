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

// Inline, and without a division for most tasks: one may take only a microsecond.
inline ProductPlan::Task ProductPlan::task(int index, int owner) const {
  const Point from = starts_[owner], to = starts_[owner + 1];
  const auto is_before = [](int task, const Piece& piece) { return task < piece.first_task; };
  const Piece& piece = std::upper_bound(pieces_.begin() + 1, pieces_.end(), index, is_before)[-1];
  const int within = index - piece.first_task, panels = piece.panels.size();
  Task task{piece.product, piece.panels.first + within, {0, piece.rows}, {}};
  if (piece.bands > 1) {
    task.panel = piece.panels.first + within % panels;
    task.rows = task.rows.part(piece.bands, within / panels);
  }
  const Range parts{index == from.task ? from.part : 0, index == to.task ? to.part : piece.parts};
  if (parts.size() == piece.parts) return task;
  if (piece.rows <= kStripRows) {
    task.strips = parts;
  } else {
    task.rows = {task.rows.part(piece.parts, parts.first).first,
                 task.rows.part(piece.parts, parts.end - 1).end};
  }
  return task;
}

}  // namespace headway
