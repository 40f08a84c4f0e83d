#pragma once

#include "memory.h"
#include "product_plan.h"

namespace headway {

// The inputs of a product: evenly spaced rows, or else a list of rows from anywhere.
struct Inputs {
  const float* operator[](int row) const { return listed ? listed[row] : rows[row]; }

  Rows rows = {};
  const float* const* listed = nullptr;
};

// Independent products that share one job. It has three phases, each made of independent calls:
// preparing each row of inputs, multiplying, and finishing each row of a stack's outputs.
class Multiplier {
 public:
  struct Row {
    int index;  // Of a product, or of a stack.
    int row;
  };

  explicit Multiplier(const Kernels& kernels) : kernels_(kernels) {}

  // What they point to must last until the job is done.
  void add(Inputs in, const Product& product) { given_.push_back({in, product}); }
  void clear() { given_.clear(); }
  // Finds memory for everything that was added, and cuts it into tasks.
  void plan(const Shares& shares);

  // Whether each product has `rows` evenly spaced rows, so that `prepare_row` can be used.
  bool goes_by_row(int rows) const;
  void prepare_row(int row) const;
  std::vector<Row> rows_to_prepare() const;
  size_t floats_to_prepare() const;
  void prepare(Row row) const;

  std::span<const Range> runs() const { return plan_.runs(); }
  // The weights that a thread will read first.
  std::span<const std::byte> first_weights(int thread) const;
  size_t scratch_bytes() const;
  // Returns the outputs that it wrote.
  Range multiply(int task, int owner, float* scratch) const;

  std::vector<Row> rows_to_finish() const;
  void finish(Row row) const;

 private:
  struct Given {
    Inputs in;
    Product product;
  };
  struct Preparation {
    Inputs in;
    int product;  // The first that reads the result.
    size_t offset;
  };
  // A matrix whose parts differ in format. Its epilogue follows once all their outputs are there.
  struct Stack {
    Product product;
    Rows sums;
  };

  void split_stacks();
  void add_part(const Inputs& in, const Product& product);

  const Kernels& kernels_;
  std::vector<Given> given_;
  std::vector<Product> products_;  // With each stack's parts in its place.
  std::vector<size_t> offsets_;    // Of each one's prepared inputs.
  std::vector<Preparation> preparations_;
  std::vector<Stack> stacks_;
  ProductPlan plan_;
  Scratch prepared_memory_, sum_memory_;
  std::byte* prepared_ = nullptr;
  size_t prepared_bytes_ = 0;
};

}  // namespace headway
