#include "plain_step.hpp"

#include <algorithm>
#include <chrono>
#include <numeric>

namespace backplane {

// The zeros also serve as page tables, of which a graph has a few.
PlainStep::PlainStep(uint32_t max_tokens)
    : tokens_(max_tokens), zeros_(max_tokens + BP_PAGE_TOKENS), positions_(max_tokens) {
    std::iota(positions_.begin(), positions_.end(), 0);
}

bp_step PlainStep::make(uint32_t token_count, std::span<const float *const> inputs, float *output,
                        uint32_t output_rows) {
    output_ = output;
    output_rows_ = output_rows;
    return {.struct_size = sizeof(bp_step),
            .token_count = token_count,
            .sequence_count = 1,
            .page_stride = (token_count + BP_PAGE_TOKENS - 1) / BP_PAGE_TOKENS,
            .tokens = tokens_.data(),
            .positions = positions_.data(),
            .sequences = zeros_.data(),
            .page_tables = zeros_.data(),
            .inputs = inputs.data(),
            .output_rows = &output_rows_,
            .outputs = &output_};
}

double step_seconds(Program &program, const bp_step &step) {
    const auto begun = std::chrono::steady_clock::now();
    program.submit(step);
    program.wait();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - begun).count();
}

double shortest_seconds(double enough, const std::function<double()> &measure) {
    constexpr size_t max_repeats = 10;
    std::vector<double> times;
    do {
        times.push_back(measure());
    } while (times.size() < max_repeats && std::reduce(times.begin(), times.end()) < enough);
    return std::ranges::min(times);
}

} // namespace backplane
