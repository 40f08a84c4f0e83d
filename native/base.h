#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace headway {

// Rows of activations and logits are padded to this many floats, so no kernel has a scalar tail.
constexpr int kRowAlignment = 64;
constexpr int kCacheLine = 64;

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Where part `index` starts when `total` items are cut into `parts` nearly equal runs.
constexpr int split_point(int total, int parts, int index) {
  return static_cast<int>(int64_t{total} * index / parts);
}

struct Range {
  int size() const { return end - first; }
  // One of `parts` nearly equal runs of it.
  Range part(int parts, int index) const {
    return {first + split_point(size(), parts, index),
            first + split_point(size(), parts, index + 1)};
  }

  int first = 0;
  int end = 0;
};

constexpr int kMaxWidth = 1 << 22;

constexpr bool is_width(int64_t width) { return width > 0 && width <= kMaxWidth; }

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline const float* data_or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

// A view of rows of floats.
struct Rows {
  float* data = nullptr;
  size_t stride = 0;

  float* operator[](int row) const { return data + row * stride; }
  Rows from(int row) const { return {(*this)[row], stride}; }
};

// A view of heads within rows. A kernel may read, and not write, up to 15 floats past a head.
struct Heads {
  Rows rows;
  int stride = 0;

  explicit operator bool() const { return rows.data != nullptr; }
  float* operator()(int row, int head) const { return rows[row] + head * stride; }
};

}  // namespace headway
