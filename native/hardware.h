#pragma once

#include <array>
#include <string>

namespace headway {

// What `threads` threads achieve at best: bytes read a second, then int8 and 16-bit operations a
// second. Takes about two seconds and 1 GiB.
std::array<double, 3> measure_hardware(const std::string& instruction_set, int threads);

}  // namespace headway
