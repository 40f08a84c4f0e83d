// A model as the native code holds it: packed matrices, and a flat program over numbered buffers.
#pragma once

#include <array>
#include <variant>

#include "batch.h"
#include "kernels.h"
#include "memory.h"
#include "thread_pool.h"

namespace headway {

struct EmbedOp {
  int matrix, target;
  float scale;
};

struct NormOp {
  int source, target;
  std::vector<float> gain;
  float epsilon;
  bool accumulate;
};

struct LinearOp {
  int source, target, matrix;
  std::vector<float> bias;
  Epilogue epilogue;
};

struct AttentionOp {
  int source, target, layer, query_heads;
  float scale;
  int rotary;
  Kind kind;
  bool gated;
  std::vector<float> query_gain, key_gain;
  float epsilon;
  bool only_outputs = false;  // Rows that yield no output are dropped straight afterwards.
};

struct ConvolutionOp {
  int source, target, taps;
  std::vector<float> weights;
  size_t state_offset;
};

struct DeltaOp {
  int mixed, projected, target;
  DeltaShape shape;
  std::vector<float> decay_rate, step_bias, gain;
  float epsilon;
  size_t state_offset;
};

struct ExpertsOp {
  int source, scores, gathered, hidden, target;
  std::vector<int> gate_ups, downs;
  int active;
  bool normalise;
};

struct RotaryTable {
  std::vector<float> frequencies;
  float scale;
};

// From here on the step keeps only the rows that yield an output.
struct SelectOp {
  std::vector<int> buffers;
};

struct SampleOp {
  int source, matrix;
};

using Op = std::variant<EmbedOp, NormOp, LinearOp, AttentionOp, ConvolutionOp, DeltaOp, ExpertsOp,
                        SelectOp, SampleOp>;

// Each builder checks its arguments against what exists, so a program cannot read out of bounds.
class Model {
 public:
  Model(const std::string& instruction_set, int threads, int kv_heads, int head_dim, int window);

  int add_buffer(int width);
  int add_matrix(int outputs, int inputs, Format format, bool gated);
  int add_rotary(std::vector<float> frequencies, float scale);

  // Packs `count` rows of a checkpoint as outputs from `first` on, of the gate or the up half.
  void pack(int matrix, int first, bool up_half, const void* rows, Format format, int count,
            int inputs);

  void embed(int matrix, int target, float scale);
  void norm(int source, int target, std::vector<float> gain, float epsilon, bool accumulate);
  // A gated matrix's bias is the gate's followed by the up's.
  void linear(int source, int target, int matrix, const std::vector<float>& bias,
              Epilogue epilogue);
  void attention(int source, int target, bool sliding, int query_heads, float scale, int rotary,
                 bool gated, std::vector<float> query_gain, std::vector<float> key_gain,
                 float epsilon);
  // Each channel's taps lie together in `weights`, oldest first.
  void convolution(int source, int target, const std::vector<float>& weights);
  void delta_rule(int mixed, int projected, int target, int key_heads, int key_dim,
                  std::vector<float> decay_rate, std::vector<float> step_bias,
                  std::vector<float> gain, float epsilon);
  void experts(int source, int scores, int gathered, int hidden, int target,
               std::vector<int> gate_ups, std::vector<int> downs, int active, bool normalise);
  void select(std::vector<int> buffers);
  void sample(int source, int matrix);

  size_t weight_bytes() const { return arena_.allocated(); }

 private:
  friend class Runner;

  int width_of(int buffer) const;
  const Matrix& matrix_at(int index) const;
  bool joins(int matrix, int source, int target, bool gated) const;
  size_t reserve_state(size_t floats);
  void use_vocabulary(const Matrix& matrix);
  void append(Op op);

  const Kernels& kernels_;
  ThreadPool pool_;
  std::array<KvCache, 2> kv_shapes_;
  size_t slot_floats_ = 0;
  Arena arena_;
  std::vector<int> widths_;
  std::vector<Matrix> matrices_;
  std::vector<RotaryTable> rotaries_;
  std::vector<Op> ops_;
  int vocabulary_ = 0;
  bool selected_ = false;
  bool complete_ = false;
};

}  // namespace headway
