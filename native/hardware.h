#pragma once

#include <array>
#include <string>

#include "shares.h"

namespace headway {

// What a thread in each place achieves at best: bytes read a second, then int8 and 16-bit
// operations a second. Takes about two seconds and 1 GiB.
std::array<double, 3> measure_hardware(const std::string& instruction_set,
                                       const std::vector<Place>& places);

}  // namespace headway
