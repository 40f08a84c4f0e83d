// The calls that differ between operating systems. Where one is missing, it does nothing.
#pragma once

#include <pthread.h>

#include <chrono>
#include <cstddef>
#include <vector>

namespace headway::system {

// The CPUs that the calling thread may run on.
std::vector<int> allowed_cpus();
// A refusal only costs speed, so it is ignored. So is an empty list.
void set_allowed_cpus(pthread_t thread, const std::vector<int>& cpus);

// How long a thread has run. Always zero where the system does not say.
std::chrono::nanoseconds cpu_time(pthread_t thread);

void advise_huge_pages(void* memory, size_t bytes, bool wanted);
void release_pages(void* memory, size_t bytes);

}  // namespace headway::system
