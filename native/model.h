// A model as the native code holds it: packed matrices, and a flat program over numbered buffers.
#pragma once

#include <variant>

#include "kernels.h"
#include "memory.h"
#include "thread_pool.h"

namespace headway {

struct EmbedOp {
  int matrix, target;
};

struct NormOp {
  int source, target;
  std::vector<float> gain;
  float epsilon;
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
};

// From here on the step keeps only the rows that yield an output.
struct SelectOp {
  std::vector<int> buffers;
};

struct SampleOp {
  int source, matrix;
};

using Op = std::variant<EmbedOp, NormOp, LinearOp, AttentionOp, SelectOp, SampleOp>;

// Each builder checks its arguments against what exists, so a program cannot read out of bounds.
class Model {
 public:
  Model(const std::string& instruction_set, int threads, int kv_layers, int kv_heads, int head_dim);

  int add_buffer(int width);
  int add_matrix(int outputs, int inputs, Format format, bool gated);
  int add_rotary(std::vector<float> frequencies);

  // Packs `count` rows of a checkpoint as outputs from `first` on, of the gate or the up half.
  void pack(int matrix, int first, bool up_half, const void* rows, Format format, int count,
            int inputs);

  void embed(int matrix, int target);
  void norm(int source, int target, std::vector<float> gain, float epsilon);
  // A gated matrix's bias is the gate's followed by the up's.
  void linear(int source, int target, int matrix, const std::vector<float>& bias,
              Epilogue epilogue);
  void attention(int source, int target, int layer, int query_heads, float scale, int rotary);
  void select(std::vector<int> buffers);
  void sample(int source, int matrix);

  size_t weight_bytes() const { return arena_.allocated(); }

 private:
  friend class Runner;

  int width_of(int buffer) const;
  const Matrix& matrix_at(int index) const;
  void use_vocabulary(const Matrix& matrix);
  void append(Op op);

  const Kernels& kernels_;
  ThreadPool pool_;
  KvCache kv_shape_;
  Arena arena_;
  std::vector<int> widths_;
  std::vector<Matrix> matrices_;
  std::vector<std::vector<float>> rotaries_;
  std::vector<Op> ops_;
  int vocabulary_ = 0;
  bool selected_ = false;
  bool complete_ = false;
};

}  // namespace headway
