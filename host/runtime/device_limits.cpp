#include "device_limits.hpp"

#include <algorithm>
#include <numeric>

#include "backplane/helpers.h"
#include "device_memory.hpp"
#include "graph.hpp"
#include "log.hpp"
#include "session.hpp"

namespace backplane {
namespace {

constexpr uint32_t max_timed_tokens = 512;

// A slow device gets fewer repeats and fewer tokens.
constexpr int max_repeats = 10;
constexpr double enough_seconds = 0.1;

// 272 MiB are beyond the caches of nearly every device.
uint32_t matrix_side(const Device &device) {
    const uint64_t free = free_memory(device).now;
    uint32_t side = 16384;
    while (side > 1024 && device.info.memory_total != 0 && 3ULL * side * side > free) {
        side /= 2;
    }
    return side;
}

Graph matmul_graph(uint32_t side) {
    GraphBuilder builder(
        {.max_tokens = max_timed_tokens, .max_pages = max_timed_tokens / BP_PAGE_TOKENS});
    const WeightId matrix = builder.weight("a test matrix", {BP_TYPE_Q8_0, side, side, 1});
    builder.output(builder.matmul(builder.input(side), matrix));
    return builder.finish();
}

// This byte makes an ordinary number of every field of a block.
void fill_matrix(uint64_t /*offset*/, std::span<std::byte> bytes) {
    std::ranges::fill(bytes, std::byte{0x15});
}

// Returns the shortest time of several steps, without their transfers.
double matmul_seconds(Program &program, uint32_t side, uint32_t token_count) {
    const std::vector<int32_t> tokens(token_count);
    const std::vector<uint32_t> zeros(token_count);
    std::vector<uint32_t> positions(token_count);
    std::iota(positions.begin(), positions.end(), 0);
    const std::vector<float> input(size_t{token_count} * side, 1);
    std::vector<float> output(input.size());
    const float *const inputs[] = {input.data()};
    float *const outputs[] = {output.data()};
    const bp_step step{.struct_size = sizeof step,
                       .token_count = token_count,
                       .sequence_count = 1,
                       .page_stride = (token_count + BP_PAGE_TOKENS - 1) / BP_PAGE_TOKENS,
                       .tokens = tokens.data(),
                       .positions = positions.data(),
                       .sequences = zeros.data(),
                       .page_tables = zeros.data(),
                       .inputs = inputs,
                       .output_rows = &token_count,
                       .outputs = outputs};

    std::vector<double> times;
    while (times.size() < max_repeats && std::reduce(times.begin(), times.end()) < enough_seconds) {
        program.submit(step);
        program.wait();
        double &seconds = times.emplace_back();
        for (const bp_span &span : program.spans()) {
            seconds += span.kind == BP_SPAN_COMPUTE ? span.duration : 0;
        }
    }
    return std::ranges::min(times);
}

std::optional<DeviceLimits> time_products(const Device &device, uint32_t threads) {
    const uint32_t side = matrix_side(device);
    const Graph graph = matmul_graph(side);
    if (!device.supports(graph.view(), graph.nodes[0])) {
        return std::nullopt;
    }
    const Session session(device, threads);
    const Weight matrix(session, graph.weights[0], {graph.weight_names[0], fill_matrix});
    bp_weight *const weights[] = {matrix.handle()};
    Program program(session, graph.view(), weights, {});
    if (!program.start_profile()) {
        return std::nullopt;
    }

    const auto bytes = static_cast<double>(bp_weight_bytes(graph.weights.data()));
    DeviceLimits limits{.bytes_per_second = bytes / matmul_seconds(program, side, 1)};
    double seconds = 0;
    for (uint32_t tokens = 32; tokens <= max_timed_tokens && seconds < enough_seconds;
         tokens *= 4) {
        seconds = matmul_seconds(program, side, tokens);
        limits.operations_per_second =
            std::max(limits.operations_per_second, 2.0 * side * side * tokens / seconds);
    }
    return limits;
}

} // namespace

std::optional<DeviceLimits> measure_limits(const Device &device, uint32_t threads) {
    try {
        return time_products(device, threads);
    } catch (const DeviceError &error) {
        log_warning(std::string(error.what()) + "; the profile goes without its limits");
        return std::nullopt;
    }
}

} // namespace backplane
