#include "isa/target.h"

#define HEADWAY_VNNI
HEADWAY_BEGIN_TARGET("avx2,fma,f16c")
#include "simd/avx2.h"

#include "kernels/table.h"
HEADWAY_END_TARGET

namespace headway {
extern const Kernels kAvx2Vnni = kTable;
}
