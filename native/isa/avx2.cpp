#include "isa/target.h"

HEADWAY_BEGIN_TARGET("avx2,fma,f16c")
#include "simd/avx2.h"

#include "kernels/table.h"
HEADWAY_END_TARGET

namespace headway {
extern const Kernels kAvx2 = kTable;
}
