// The ends of a vision tower: from pixels to rows with their positions, and from patches to tokens.
#include <array>

#include "forward_pass.h"

namespace headway {
namespace {

constexpr int kChannels = 3, kDown = 1, kAcross = 2;

class Patches : public RowOp {
 public:
  Patches(Fields& fields, Model& model)
      : target_(fields.buffer("target")),
        means_(fields.padded_floats("means", kChannels)),
        deviations_(fields.padded_floats("deviations", kChannels)) {
    int& bytes = model.encoder_limits().patch_bytes;
    require(target_.width % kChannels == 0 && bytes == 0, "the patches do not fit their buffer");
    bytes = target_.width;
    model.require_every_row();
  }

 private:
  void run_row(const ForwardPass& pass, int row, float*) const override {
    const size_t patch = pass.first_row() + row;
    const uint8_t* pixel = &pass.batch().encoder_input->pixels[patch * target_.width];
    float* out = pass[target_][row];
    for (int channel = 0; channel < kChannels; ++channel) {
      const float slope = 1 / (255 * deviations_[channel]);
      const float offset = -means_[channel] / deviations_[channel];
      for (int i = 0; i < target_.width / kChannels; ++i) *out++ = *pixel++ * slope + offset;
    }
  }

  Buffer target_;
  std::vector<float> means_, deviations_;
};

class AddPatchPosition : public RowOp {
 protected:
  AddPatchPosition(Fields& fields, Model& model)
      : table_(fields.matrix("table")), target_(fields.buffer("target")) {
    require(table_.inputs == target_.width && table_.parts.empty() && !table_.gated,
            "the embedding does not fit its buffer");
    require(model.encoder_limits().patch_bytes > 0, "only patches have such positions");
    model.require_every_row();
    scratch_floats_ = table_.depth;
  }

  void add(const ForwardPass& pass, int row, int index, float weight, float* entry) const {
    if (weight == 0) return;
    pass.kernels().unpack(table_, index, entry);
    pass.kernels().add_scaled(entry, weight, target_.width, pass[target_][row]);
  }

  Matrix table_;
  Buffer target_;
};

class AddGridPosition : public AddPatchPosition {
 public:
  AddGridPosition(Fields& fields, Model& model)
      : AddPatchPosition(fields, model), side_(static_cast<int>(std::sqrt(table_.outputs))) {
    require(side_ * side_ == table_.outputs, "the positions are not a square");
  }

 private:
  struct Neighbour {
    int index;
    float weight;
  };

  std::array<Neighbour, 2> neighbours(const ForwardPass& pass, int row, int axis) const {
    const int last = std::max(1, pass.batch().encoder_input->grid[axis] - 1);
    const int scaled = pass.coordinate(row, axis) * (side_ - 1), below = scaled / last;
    const float beyond = static_cast<float>(scaled % last) / last;
    return {{{below, 1 - beyond}, {std::min(below + 1, side_ - 1), beyond}}};
  }

  void run_row(const ForwardPass& pass, int row, float* entry) const override {
    for (const Neighbour down : neighbours(pass, row, kDown)) {
      for (const Neighbour across : neighbours(pass, row, kAcross)) {
        add(pass, row, down.index * side_ + across.index, down.weight * across.weight, entry);
      }
    }
  }

  int side_;
};

class AddAxisPosition : public AddPatchPosition {
 public:
  AddAxisPosition(Fields& fields, Model& model)
      : AddPatchPosition(fields, model), axis_(fields.integer("axis")) {
    require(axis_ == kDown || axis_ == kAcross, "an image has no such axis");
    int& most = model.encoder_limits().coordinates;
    most = std::min(most, table_.outputs);
  }

 private:
  void run_row(const ForwardPass& pass, int row, float* entry) const override {
    add(pass, row, pass.coordinate(row, axis_), 1, entry);
  }

  int axis_;
};

class MergePatches : public Op {
 public:
  MergePatches(Fields& fields, Model& model)
      : source_(fields.buffer("source")), averages_(fields.flag("averages")) {
    const int side = fields.integer("side");
    model.merge_patches(side);
    count_ = side * side;
    target_ = fields.buffer("target");
    require(
        target_ != source_ && target_.width == int64_t{source_.width} * (averages_ ? 1 : count_),
        "the merged patches do not fit their buffer");
  }

  void run(ForwardPass& pass) const override {
    const Rows patches = pass[source_];
    pass.merge_rows(count_);
    pass.queue_rows([this, &pass, patches](int row, int) {
      float* out = pass[target_][row];
      if (averages_) std::fill_n(out, target_.width, 0.0f);
      for (int patch = row * count_; patch < (row + 1) * count_; ++patch) {
        if (averages_) {
          pass.kernels().add_scaled(patches[patch], 1.0f / count_, source_.width, out);
        } else {
          out = std::copy_n(patches[patch], source_.width, out);
        }
      }
    });
    pass.finish_rows();
  }

 private:
  Buffer source_, target_;
  bool averages_;
  int count_;
};

const Registration<Patches> patches("Patches");
const Registration<AddGridPosition> add_grid_position("AddGridPosition");
const Registration<AddAxisPosition> add_axis_position("AddAxisPosition");
const Registration<MergePatches> merge_patches("MergePatches");

}  // namespace
}  // namespace headway
