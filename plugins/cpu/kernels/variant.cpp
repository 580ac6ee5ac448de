#include "variant.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

// constinit, since code that ran when the plugin is opened could already use the new instructions.
constinit const Kernels kKernels{
    .matrix = matrix,
    .quantize = quantize,
    .finish_strip = finish_strip,
    .shorts = &kShortKernels,
    .store_key_value = store_key_value,
    .attend = attend,
    .attend_both_ways = attend_both_ways,
    .store_latent = store_latent,
    .attend_latent = attend_latent,
    .score_blocks = score_blocks,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .scan = scan,
    .delta_chunk = kDeltaTokens,
    .normalize = normalize,
    .rotate = rotate,
    .elementwise = elementwise,
    .add_scaled = add_scaled,
    .hadamard = hadamard,
    .top_k = top_k,
};

} // namespace backplane::cpu::BP_CPU_VARIANT
