// Rotary position embedding, where attention does not apply it itself.
#include "forward_pass.h"

namespace headway {
namespace {

class Rotate : public RowOp {
 public:
  Rotate(Fields& fields, Model&)
      : view_(fields.view("view")),
        rotary_(fields.rotary("rotary")),
        interleaved_(fields.flag("interleaved")) {
    require(2 * rotary_.pairs <= view_.head_dim,
            "there are more rotary dimensions than a head has");
  }

 private:
  void run_row(const ForwardPass& pass, int row, float*) const override {
    const Heads heads = pass[view_];
    const int pairs = rotary_.pairs, stride = interleaved_ ? 2 : 1,
              apart = interleaved_ ? 1 : pairs;
    const float *cosines = pass[rotary_][row], *sines = cosines + pairs;
    for (int head = 0; head < view_.heads; ++head) {
      float* x = heads(row, head);
      for (int i = 0; i < pairs; ++i, x += stride) {
        const float low = x[0], high = x[apart];
        x[0] = low * cosines[i] - high * sines[i];
        x[apart] = high * cosines[i] + low * sines[i];
      }
    }
  }

  View view_;
  Rotary rotary_;
  bool interleaved_;
};

const Registration<Rotate> rotate("Rotate");

}  // namespace
}  // namespace headway
