// A model's matrices: their shapes, their memory, and the packing of a checkpoint's rows into them.
#pragma once

#include <deque>
#include <span>

#include "kernels.h"
#include "memory.h"
#include "repack.h"
#include "thread_pool.h"

namespace headway {

// Where a run of a checkpoint's rows goes: outputs from `first` on, of the gate or the up half.
struct Destination {
  int matrix;
  int first;
  bool up_half;
};

class Weights {
 public:
  // A huge page is larger than a NUMA node's part of most matrices.
  Weights(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), arena_(pool.shares().nodes() == 1) {}
  Weights(const Weights&) = delete;

  // Each of these returns the new matrix's index. It takes no memory until it is packed or used.
  int add_matrix(int outputs, int inputs, Format format, bool gated);
  // Packed column i multiplies input `input_order[i]`, or input i if that list is empty.
  int add_gguf_matrix(int outputs, int inputs, bool gated, std::vector<int> input_order,
                      const std::string& type);
  int add_grouped_matrix(int outputs, int inputs, bool gated, std::vector<int> input_order,
                         int bits, int group_size, Scaling scaling, Format scale_type,
                         float factor);
  // The parts' outputs end to end, for a product whose parts differ in format.
  int stack(const std::vector<int>& parts, bool gated);

  size_t matrix_bytes(int index) const;
  size_t bytes() const;

  // Keeps a matrix in memory that belongs to `owner`: zeroed, to be packed, or already packed.
  void place(int index, std::span<std::byte> memory, bool writable, std::shared_ptr<void> owner);
  // Forgets that memory.
  void detach(int index);

  // Makes the system supply these matrices' memory now, rather than while they are packed.
  void touch(const std::vector<int>& indices);

  void pack(Destination to, std::span<const uint8_t> rows, int count, Format format);
  void pack_gguf(Destination to, std::span<const uint8_t> rows, int count, const std::string& type);
  void pack_grouped(Destination to, const GroupedRows& rows);

  // One output's weights, as the kernels read them.
  std::vector<float> unpack(int index, int output, bool up_half);

  const Matrix& use(int index);

 private:
  struct Entry {
    Matrix matrix;
    bool writable = true;
    bool in_use = false;  // An op has a copy of the matrix, so its memory must stay.
    std::shared_ptr<void> owner = nullptr;
  };

  int add(Matrix matrix);
  int add_quantised(int outputs, int inputs, bool gated, std::vector<int> input_order,
                    const Quantisation& quantisation);
  size_t checked(int index) const;
  void allocate(Matrix& matrix);
  const Matrix& with_memory(int index);
  const Matrix& to_pack(Destination to, int count);
  void copy_floats(const Matrix& matrix, Destination to, const uint8_t* rows, int count);
  template <class Read>
  void repack(const Matrix& matrix, Destination to, int count, const Read& read);

  const Kernels& kernels_;
  ThreadPool& pool_;
  Arena arena_;
  std::deque<Entry> entries_;
};

}  // namespace headway
