#include "isa/target.h"

#define HEADWAY_VNNI
HEADWAY_BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,avx2,fma,f16c")
#include "simd/avx512.h"

#include "kernels/table.h"
HEADWAY_END_TARGET

namespace headway {
extern const Kernels kAvx512Vnni = kTable;
}
