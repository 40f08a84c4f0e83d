// An op of a program. Each is a class in a file of ops/, which registers it under Python's name.
#pragma once

#include <memory>
#include <string>

#include "base.h"

namespace headway {

class Fields;
class ForwardPass;
class Model;

// Holds a row of floats for each token of a step. Rows are padded to whole vectors.
struct Buffer {
  bool operator==(const Buffer&) const = default;

  int index;
  int width;
};

// Columns of a buffer, as heads that start `stride` columns apart.
struct View {
  int width() const { return heads * head_dim; }
  bool has_shape(int count, int size) const { return heads == count && head_dim == size; }

  Buffer buffer;
  int start;
  int heads;
  int head_dim;
  int stride;
};

// One of a model's tables of rotary frequencies.
struct Rotary {
  int index;
  int pairs;
};

// An op's constructor takes `Fields&` and `Model&`. It checks that the fields fit together, so that
// no program can read out of bounds.
class Op {
 public:
  virtual ~Op() = default;
  virtual void run(ForwardPass& pass) const = 0;
  // Whether the work that earlier ops have queued for each row must be done before `run` is called.
  virtual bool needs_rows_done() const { return true; }
  // In an encoder, whether the earlier ops must have run for every row before this one has any.
  virtual bool starts_stage() const { return false; }
};

// An op in which no row depends on another. A run of these, and the preparation of the product that
// follows them, is one job: each thread takes its rows through them all.
class RowOp : public Op {
 public:
  void run(ForwardPass& pass) const final;
  bool needs_rows_done() const final { return false; }

 protected:
  virtual void run_row(const ForwardPass& pass, int row, float* scratch) const = 0;

  size_t scratch_floats_ = 0;
};

using OpFactory = std::unique_ptr<Op> (*)(Fields&, Model&);

void register_op(const std::string& name, OpFactory factory);
std::unique_ptr<Op> make_op(const std::string& name, Fields& fields, Model& model);

template <class T>
struct Registration {
  explicit Registration(const char* name) {
    register_op(name, [](Fields& fields, Model& model) -> std::unique_ptr<Op> {
      return std::make_unique<T>(fields, model);
    });
  }
};

}  // namespace headway
