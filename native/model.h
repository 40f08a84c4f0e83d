// A model as the native code holds it: packed matrices, and a flat list of ops over buffers.
#pragma once

#include <optional>

#include "batch.h"
#include "fields.h"
#include "guess_replay.h"
#include "weights.h"

namespace headway {

struct RotaryTable {
  bool operator==(const RotaryTable&) const = default;

  std::vector<float> frequencies;
  float scale;
  std::vector<int> axes;  // If given, the axis whose position turns each pair.
};

struct KvShape {
  int heads, head_dim, vectors, window;
};

// Where an attention op keeps its keys and values.
struct KvLayer {
  int group;
  int index;
};

class Model {
 public:
  Model(Model&&) = default;
  // Each place is a thread.
  Model(const std::string& instruction_set, const std::vector<Place>& places);
  // Models that share threads must take turns, for packing as for steps.
  Model(const std::string& instruction_set, std::shared_ptr<ThreadPool> threads);

  // Another program on the same threads, which may use the same matrices.
  static Model beside(const Model& other) { return Model(other.kernels_, other.shared_); }

  Weights& weights() { return shared_->weights; }
  // Declares the next cache group, before any op that belongs to it. A window of zero keeps every
  // token.
  void add_kv_group(int heads, int head_dim, int vectors, int window);
  // Throws if the op or any of its fields is not implemented, or if the fields do not fit.
  void add_op(const std::string& name, FieldValues values);

  // The rest is for the constructors of ops. Equal arguments give the same buffer or table.
  Buffer buffer(const std::string& name, int width);
  Rotary rotary(const RotaryTable& table);

  KvLayer add_kv_layer(const KvShape& shape);
  KvLayer latest_kv_layer(const KvShape& shape) const;
  // Returns where the floats start within a page of recurrent state.
  size_t add_recurrent_state(size_t floats);

  KeptView keep_for_replay(const View& view);

  void use_vocabulary(const Matrix& matrix);
  void require_every_row() const;
  void select_rows();
  void complete();

  // For ops that only an encoder can have.
  EncoderLimits& encoder_limits();
  void complete_encoder(Buffer result);
  // Buffers that are first named after this have one row for each square of patches.
  void merge_patches(int side);

 private:
  friend class Encoder;
  friend class ForwardPass;
  friend class Runner;

  struct Shared {
    Shared(const Kernels& kernels, std::shared_ptr<ThreadPool> threads)
        : pool(std::move(threads)), weights(kernels, *pool) {}

    std::shared_ptr<ThreadPool> pool;
    Weights weights;
  };

  Model(const Kernels& kernels, std::shared_ptr<Shared> shared)
      : kernels_(kernels), shared_(std::move(shared)) {}

  int kv_group(const KvShape& shape) const;

  const Kernels& kernels_;
  std::shared_ptr<Shared> shared_;
  std::vector<KvCache> kv_shapes_;
  std::optional<size_t> recurrent_floats_;
  std::map<std::pair<std::string, int>, int> buffer_indices_;
  std::vector<int> widths_;
  std::vector<RotaryTable> rotaries_;
  std::vector<std::unique_ptr<Op>> ops_;
  size_t kept_floats_ = 0;
  int vocabulary_ = 0;
  std::optional<EncoderLimits> encoder_limits_;
  std::optional<Buffer> encoder_result_;
  int merged_side_ = 1;
  size_t first_merged_buffer_ = SIZE_MAX;
  bool selected_ = false;
  bool complete_ = false;
};

// For counts of heads, their sizes and the like.
constexpr bool is_small(int64_t size) { return size > 0 && size <= 1024; }

}  // namespace headway
