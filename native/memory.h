#pragma once

#include <vector>

#include "base.h"

namespace headway {

// Zeroed memory, which costs nothing until it is touched.
class Mapping {
 public:
  Mapping() = default;
  explicit Mapping(size_t bytes, bool huge_pages = true);
  Mapping(Mapping&& other) noexcept;
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

  // Returns to the system the whole pages within a range.
  void release(size_t offset, size_t bytes);

 private:
  void* base_ = nullptr;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

// Lays allocations end to end, so that small matrices share huge pages.
class Arena {
 public:
  explicit Arena(bool huge_pages) : huge_pages_(huge_pages) {}

  std::byte* allocate(size_t bytes);

 private:
  bool huge_pages_;
  std::vector<Mapping> mappings_;
  size_t used_ = 0;
};

// Working memory that grows on demand. Growing zeroes it.
class Scratch {
 public:
  template <class T = std::byte>
  T* reserve(size_t count) {
    const size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    std::byte bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

}  // namespace headway
