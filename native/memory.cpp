#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <utility>

#include "system.h"

namespace headway {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kArenaStep = size_t{256} << 20;

}  // namespace

Mapping::Mapping(size_t bytes, bool huge_pages) : size_(round_up(bytes, kHugePage)) {
  base_ = mmap(nullptr, size_ + kHugePage, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<std::byte*>(round_up(reinterpret_cast<size_t>(base_), kHugePage));
  system::advise_huge_pages(data_, size_, huge_pages);
}

Mapping::Mapping(Mapping&& other) noexcept { *this = std::move(other); }

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(base_, other.base_);
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Mapping::~Mapping() {
  if (base_) munmap(base_, size_ + kHugePage);
}

void Mapping::release(size_t offset, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t first = round_up(offset, page), end = (offset + bytes) / page * page;
  if (first < end) system::release_pages(data_ + first, end - first);
}

std::byte* Arena::allocate(size_t bytes) {
  bytes = round_up<size_t>(bytes, kCacheLine);
  if (mappings_.empty() || used_ + bytes > mappings_.back().size()) {
    mappings_.emplace_back(std::max(bytes, kArenaStep), huge_pages_);
    used_ = 0;
  }
  return mappings_.back().data() + std::exchange(used_, used_ + bytes);
}

}  // namespace headway
