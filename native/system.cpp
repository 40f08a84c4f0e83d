#include "system.h"

#include <sched.h>
#include <sys/mman.h>
#include <time.h>

#include <algorithm>
#include <numeric>
#include <thread>

namespace headway::system {
namespace {

std::vector<int> every_cpu() {
  std::vector<int> cpus(std::max(1u, std::thread::hardware_concurrency()));
  std::iota(cpus.begin(), cpus.end(), 0);
  return cpus;
}

}  // namespace

#if defined(__linux__) && !defined(HEADWAY_POSIX_ONLY)

std::vector<int> allowed_cpus() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) != 0) return every_cpu();
  std::vector<int> cpus;
  for (int cpu = 0, left = CPU_COUNT(&set); left > 0; ++cpu) {
    if (!CPU_ISSET(cpu, &set)) continue;
    cpus.push_back(cpu);
    --left;
  }
  return cpus;
}

void set_allowed_cpus(pthread_t thread, const std::vector<int>& cpus) {
  if (cpus.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  pthread_setaffinity_np(thread, sizeof set, &set);
}

std::chrono::nanoseconds cpu_time(pthread_t thread) {
  clockid_t clock;
  timespec time{};
  if (pthread_getcpuclockid(thread, &clock) == 0) clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

void advise_huge_pages(void* memory, size_t bytes, bool wanted) {
  madvise(memory, bytes, wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

void release_pages(void* memory, size_t bytes) { madvise(memory, bytes, MADV_DONTNEED); }

#else

std::vector<int> allowed_cpus() { return every_cpu(); }

void set_allowed_cpus(pthread_t, const std::vector<int>&) {}

std::chrono::nanoseconds cpu_time(pthread_t) { return {}; }

void advise_huge_pages(void*, size_t, bool) {}

// Only Linux frees pages when it is advised to. Elsewhere, fresh ones are mapped over them.
void release_pages(void* memory, size_t bytes) {
  mmap(memory, bytes, PROT_READ | PROT_WRITE,
       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

#endif

}  // namespace headway::system
