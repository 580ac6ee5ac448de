#include "reduction.hpp"

#include <bit>

namespace backplane::vulkan {

Reduction::Reduction(const Assembly &assembly, const plugin::FusedLinear &fused,
                     const plugin::Update &update)
    : hardware_(assembly.hardware), input_(fused.input), mask_(update.mask),
      fixed_{.gain = fused.norm ? assembly.vector(fused.norm->weights[0]) : 0,
             .matrix = assembly.vector(update.reduction),
             .fours = assembly.weights[update.reduction]->info().columns / 4,
             .rank = assembly.weights[update.reduction]->info().rows,
             .epsilon = fused.norm ? fused.norm->parameters.norm.epsilon : 0} {}

void Reduction::record(const Frame &frame) const {
    ReduceArguments arguments = fixed_;
    arguments.values = frame.value(input_);
    arguments.mask = frame.value(mask_);
    arguments.results = frame.reduced();
    arguments.tokens = frame.rows(input_);

    // Larger blocks share their loads, where there are enough of them to fill a large GPU.
    constexpr uint32_t kLeastBlocks = 128;
    const uint32_t results = arguments.tokens * rank();
    const uint32_t side = results >= 16 * kLeastBlocks ? 4 : results >= 4 * kLeastBlocks ? 2 : 1;
    const uint32_t sums = side * (side + 1);
    const uint32_t most =
        hardware_.widest_workgroup(sizeof(float) * sums, 16 * sizeof(float) * sums);
    const uint64_t share = kResidentThreads * side * side / results;
    frame.flight.dispatch(
        {"reduce",
         {static_cast<uint32_t>(std::bit_floor(std::clamp<uint64_t>(share, kRowThreads, most))),
          side}},
        {rank() / side, divide_up(arguments.tokens, side), 1}, arguments);
}

} // namespace backplane::vulkan
