#include "product_plan.h"

namespace headway {
namespace {

// A band of about this many rows pays for its own pass over the weights, and stays in one core's
// cache.
constexpr int kRowsPerBand = 128;

// A slice of a panel needs this many rows to be worth reading the panel's weights again.
constexpr int kRowsPerSlice = 12;

// Fewer rows than this take as long as reading the weights does.
constexpr int kRowsPerRead = 8;

// A smaller panel is done before a second thread would have its first strip under way.
constexpr size_t kLeastStripBytes = 32 << 10;

// Strips are slower to read than whole panels, so threads with this many panels each need none.
constexpr int kEnoughPanels = 4;

int parts_of(const Matrix& matrix, int rows, int strips) {
  if (rows > ProductPlan::kStripRows) return std::max(1, rows / kRowsPerSlice);
  const bool has_strips = !matrix.gated && matrix.bytes_before(matrix.depth) >= kLeastStripBytes;
  return has_strips ? strips : 1;
}

}  // namespace

void ProductPlan::cut(std::span<const Product> products, const Shares& shares, int strips) {
  pieces_.clear();
  starts_.resize(shares.threads() + 1);
  runs_.resize(shares.threads());
  int tasks = 0, all_panels = 0;
  for (const Product& product : products) all_panels += product.matrix->panels();
  if (all_panels >= kEnoughPanels * shares.threads()) strips = 1;
  for (int node = 0; node < shares.nodes(); ++node) {
    const size_t first_piece = pieces_.size();
    double work = 0;
    for (int index = 0; index < std::ssize(products); ++index) {
      const Matrix& matrix = *products[index].matrix;
      const int rows = products[index].rows;
      const Range panels = shares.part_of(node, matrix.panels());
      if (panels.size() == 0) continue;
      const int bands = std::max(1, (rows + kRowsPerBand / 2) / kRowsPerBand);
      const double task_work =
          1.0 * matrix.bytes_before(matrix.depth) * std::max(rows / bands, kRowsPerRead);
      pieces_.push_back({index, rows, panels, bands, parts_of(matrix, rows / bands, strips), tasks,
                         work, task_work});
      tasks += bands * panels.size();
      work += bands * panels.size() * task_work;
    }
    size_t at = pieces_.size();
    shares.divide(node, work, [&](int thread, double wanted, double rounding) {
      if (work == 0) {
        starts_[thread] = {tasks, 0};
        return 0.0;
      }
      while (at > first_piece + 1 && pieces_[at - 1].work_before > wanted) --at;
      const Piece& piece = pieces_[at - 1];
      const double part_work = piece.task_work / piece.parts;
      const auto parts = static_cast<int64_t>((wanted - piece.work_before) / part_work + rounding);
      starts_[thread] = {piece.first_task + static_cast<int>(parts / piece.parts),
                         static_cast<int>(parts % piece.parts)};
      return piece.work_before + parts * part_work;
    });
  }
  starts_.back() = {tasks, 0};
  for (int thread = 0; thread < shares.threads(); ++thread) {
    const Point from = starts_[thread], to = starts_[thread + 1];
    const bool is_empty = from.task == to.task && from.part == to.part;
    runs_[thread] = {from.task, is_empty ? from.task : to.task + (to.part > 0)};
  }
}

}  // namespace headway
