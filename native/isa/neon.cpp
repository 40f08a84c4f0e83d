#include "isa/target.h"

HEADWAY_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#include "simd/neon.h"

#include "kernels/table.h"
HEADWAY_END_TARGET

namespace headway {
extern const Kernels kNeon = kTable;
}
