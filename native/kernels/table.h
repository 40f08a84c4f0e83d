// Gathers the kernels, built over whichever vector layer was included first.
#pragma once

#include "kernels/attention.h"
#include "kernels/input_attention.h"
#include "kernels/linear.h"
#include "kernels/pack.h"
#include "kernels/probe.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"
#include "kernels/strips.h"

namespace headway {
namespace {

constexpr Kernels kTable = {
    .panel = kPanel,
    .strips = kTileVectors,
    .signed_bytes = kWeightOffset == 0,
    .widen = widen,
    .pack = pack,
    .unpack = unpack,
    .prepared_bytes = prepared_bytes,
    .prepare = prepare,
    .multiply = multiply,
    .multiply_strips = multiply_strips,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .add_scaled = add_scaled,
    .activate = activate,
    .attention_scratch_bytes = attention_scratch_bytes,
    .store_kv = store_kv,
    .attend = attend,
    .combine = combine,
    .pack_input = pack_input,
    .attend_input = attend_input,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .selective_scan = selective_scan,
    .soft_cap = soft_cap,
    .block_maxima = block_maxima,
    .sum_exp = sum_exp,
    .to_weights = to_weights,
    .read_memory = read_memory,
    .spin = spin,
};

}  // namespace
}  // namespace headway
