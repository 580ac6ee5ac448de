#include "device_limits.hpp"

#include <algorithm>
#include <array>

#include "backplane/helpers.h"
#include "device_memory.hpp"
#include "graph.hpp"
#include "log.hpp"
#include "placement.hpp"
#include "plain_step.hpp"

namespace backplane {
namespace {

constexpr uint32_t max_timed_tokens = 512;

// A slow device gets fewer repeats and fewer tokens.
constexpr double enough_seconds = 0.1;

// Two devices are compared on at most so many weights, by one token and by a short prompt. One
// token of so small a matrix is mostly the trip, and the CPU has it in its cache, so there a device
// loses only by a wide margin.
constexpr uint32_t max_compared_weights = 1 << 23;
constexpr uint32_t compared_tokens = 64;
constexpr double comparing_seconds = 0.003;
constexpr double single_token_margin = 4;
constexpr double slowest_trip_seconds = 0.001;

// 272 MiB are beyond the caches of nearly every device.
uint32_t matrix_side(const Device &device) {
    const uint64_t free = free_memory(device).now;
    uint32_t side = 16384;
    while (side > 1024 && device.info.memory_total != 0 && 3ULL * side * side > free) {
        side /= 2;
    }
    return side;
}

Graph matmul_graph(const bp_weight_info &info, uint32_t max_tokens) {
    GraphBuilder builder({.max_tokens = max_tokens, .max_pages = pages_for(max_tokens)});
    const WeightId matrix = builder.weight("a test matrix", info);
    builder.output(builder.matmul(builder.input(info.columns), matrix));
    return builder.finish();
}

// This byte makes an ordinary number of every field of a block.
void fill_matrix(uint64_t /*offset*/, std::span<std::byte> bytes) {
    std::ranges::fill(bytes, std::byte{0x15});
}

// The program of a graph from matmul_graph.
class TestMatmul {
public:
    TestMatmul(const Device &device, const Graph &graph, uint32_t threads)
        : info_(graph.weights[0]), session_(device, threads),
          matrix_(session_, info_, {graph.weight_names[0], fill_matrix}),
          program_(session_, graph.view(), std::array{matrix_.handle()}, {}) {}

    // From now on the times are the plugin's own, without transfers. Says whether it has any.
    bool start_profile() { return is_profiled_ = program_.start_profile(); }

    // Returns the shortest time of several steps.
    double seconds(uint32_t token_count, double enough) {
        const std::vector<float> input(size_t{token_count} * info_.columns, 1);
        std::vector<float> output(size_t{token_count} * info_.rows);
        const float *const inputs[] = {input.data()};
        PlainStep steps(token_count);
        const bp_step step = steps.make(token_count, inputs, output.data(), token_count);
        if (!is_profiled_) {
            step_seconds(program_, step); // the first may load kernels and touch memory
        }
        return shortest_seconds(enough, [&] {
            const double whole = step_seconds(program_, step);
            double computing = 0;
            for (const bp_span &span : program_.spans()) {
                computing += span.kind == BP_SPAN_COMPUTE ? span.duration : 0;
            }
            return is_profiled_ ? computing : whole;
        });
    }

private:
    bp_weight_info info_;
    Session session_;
    Weight matrix_;
    Program program_;
    bool is_profiled_ = false;
};

std::optional<DeviceLimits> time_products(const Device &device, uint32_t threads) {
    const uint32_t side = matrix_side(device);
    const Graph graph = matmul_graph({BP_TYPE_Q8_0, side, side, 1}, max_timed_tokens);
    if (!device.supports(graph.view(), graph.nodes[0])) {
        return std::nullopt;
    }
    TestMatmul matmul(device, graph, threads);
    if (!matmul.start_profile()) {
        return std::nullopt;
    }

    const auto bytes = static_cast<double>(bp_weight_bytes(graph.weights.data()));
    DeviceLimits limits{.bytes_per_second = bytes / matmul.seconds(1, enough_seconds)};
    double seconds = 0;
    for (uint32_t tokens = 32; tokens <= max_timed_tokens && seconds < enough_seconds;
         tokens *= 4) {
        seconds = matmul.seconds(tokens, enough_seconds);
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

bool outruns(const Device &device, const Device &cpu, bp_weight_info matrix, uint32_t threads) {
    matrix.rows = std::clamp(max_compared_weights / matrix.columns, 1U, matrix.rows);
    matrix.hints = 0;
    const uint32_t limit = device.info.max_step_tokens;
    const uint32_t tokens = limit != 0 ? std::min(limit, compared_tokens) : compared_tokens;
    const Graph graph = matmul_graph(matrix, tokens);
    try {
        TestMatmul own(device, graph, threads);
        TestMatmul other(cpu, graph, threads);
        return own.seconds(1, comparing_seconds) <
                   single_token_margin * other.seconds(1, comparing_seconds) +
                       slowest_trip_seconds &&
               own.seconds(tokens, comparing_seconds) < other.seconds(tokens, comparing_seconds);
    } catch (const DeviceError &error) {
        log_warning(std::string(error.what()) + "; the model goes without it");
        return false;
    }
}

} // namespace backplane
