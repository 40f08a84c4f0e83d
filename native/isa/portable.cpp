#include "isa/target.h"

#include "simd/portable.h"

#include "kernels/table.h"

namespace headway {
extern const Kernels kPortable = kTable;
}
