#include "program.hpp"

#include <cstring>
#include <utility>

#include "attention_shape.hpp"
#include "backplane/formats.hpp"
#include "product_blocks.hpp"

namespace backplane::vulkan {
namespace {

// The plugin declines every operation that is not named here.
// clang-format off
constexpr uint32_t kOperations[] = {
    BP_OP_EMBED, BP_OP_SELECT_ROWS, BP_OP_SLICE, BP_OP_ADD, BP_OP_MULTIPLY, BP_OP_SCALE,
    BP_OP_SOFT_CAP, BP_OP_RMS_NORM, BP_OP_LAYER_NORM, BP_OP_MATMUL, BP_OP_ACTIVATION,
    BP_OP_GATED_ACTIVATION, BP_OP_ROPE, BP_OP_ATTENTION, BP_OP_TOP_K, BP_OP_SCALE_ROWS,
    BP_OP_CLAMPED_GATED_ACTIVATION, BP_OP_ROUTE_EXPERTS, BP_OP_EXPERT_MATMUL, BP_OP_EXPERT_SUM,
    BP_OP_CAUSAL_CONVOLUTION, BP_OP_GATED_DELTA_RULE, BP_OP_SAMPLE, BP_OP_ENCODER_ATTENTION,
    BP_OP_POOL_ROWS, BP_OP_CLAMP, BP_OP_HADAMARD, BP_OP_HEAD_MATMUL, BP_OP_LATENT_ATTENTION,
    BP_OP_SELECTIVE_SCAN, BP_OP_CHOOSE_BLOCKS, BP_OP_MIX_STREAMS, BP_OP_SPREAD_STREAMS};
// clang-format on

bool is_known(const bp_device * /*device*/, const bp_graph *graph, const bp_node *node) {
    return plugin::is_known(*graph, *node,
                            {.operations = kOperations,
                             .knows_type = formats::is_known,
                             .quantized_caches = true,
                             .flags = plugin::kAllFlags,
                             .last_activation = BP_ACTIVATION_SIGMOID_ROOT});
}

// Caches and scratch memory are not cut into pieces. Shaders index them with 32 bits.
uint64_t largest_allocation(const Hardware &hardware) {
    return std::min<uint64_t>(hardware.identity.maxMemoryAllocationSize, INT32_MAX);
}

bool fits_attention(const Hardware &hardware, const AttentionShape &shape) {
    const size_t query_bytes =
        sizeof(float) * kMostQueries * round_up(shape.head_size + shape.rotated_size, 8U);
    constexpr size_t kOtherSharedBytes = 5 << 10;
    return shape.head_size <= 4 * kRowThreads &&
           query_bytes + kOtherSharedBytes <= hardware.properties.limits.maxComputeSharedMemorySize;
}

bool fits_delta_rule(const Hardware &hardware, uint32_t key_size) {
    const size_t staged_bytes = 2 * sizeof(float) * kDeltaTokens * round_up(key_size, 16U);
    constexpr size_t kOtherSharedBytes = 6 << 10;
    return key_size <= kLargestDeltaKey &&
           staged_bytes + kOtherSharedBytes <=
               hardware.properties.limits.maxComputeSharedMemorySize;
}

// Returns whether a node keeps to the limits of the device, and to those that some operations have.
bool fits(const Hardware &hardware, const bp_graph &graph, const bp_node &node) {
    const uint32_t rows = std::max(graph.max_tokens, graph.max_selected);
    if (rows > kMostWorkgroups ||
        (node.cache != BP_NONE &&
         Cache::bytes(*bp_graph_cache(&graph, node.cache)) > largest_allocation(hardware))) {
        return false;
    }
    // Two codebooks take up to 12 KiB of shared memory.
    if (node.weights[0] != BP_NONE &&
        hardware.properties.limits.maxComputeSharedMemorySize < 24 << 10 &&
        formats::format_of(bp_graph_weight(&graph, node.weights[0])->type).family ==
            formats::Family::kCodebook) {
        return false;
    }
    switch (node.op) {
    case BP_OP_ATTENTION:
        return fits_attention(hardware, {graph, node});
    case BP_OP_ENCODER_ATTENTION:
    case BP_OP_LATENT_ATTENTION: {
        const AttentionShape shape(graph, node);
        return fits_attention(hardware, shape) &&
               divide_up<uint64_t>(uint64_t{rows} * shape.group_size, kMostQueries) *
                       shape.head_count <=
                   hardware.properties.limits.maxComputeWorkGroupCount[0];
    }
    case BP_OP_ROUTE_EXPERTS:
        return bp_graph_value(&graph, node.inputs[0])->width <= kMostExperts;
    case BP_OP_HEAD_MATMUL:
    case BP_OP_EXPERT_MATMUL:
    case BP_OP_EXPERT_SUM: {
        const Experts experts(graph, node);
        return experts.count <= kMostExperts && Blocks::most(rows, experts) <= kMostWorkgroups;
    }
    case BP_OP_GATED_DELTA_RULE:
        return fits_delta_rule(hardware, node.parameters.delta.key_size);
    }
    return true;
}

} // namespace

bool supports(const bp_device *device, const bp_graph *graph, const bp_node *node) {
    const Hardware &hardware = static_cast<const Card *>(device->context)->hardware;
    return is_known(device, graph, node) && fits(hardware, *graph, *node);
}

bp_status estimate(const bp_device *device, const bp_graph *const *graphs, uint32_t graph_count,
                   bp_memory_estimate *estimate, bp_error *error) {
    constexpr uint64_t kDriverBytes = 64 << 20; // pipelines and command buffers
    return plugin::guarded(error, [&] {
        const std::span all(graphs, graph_count);
        size_t scratch = 0;
        plugin::RingEstimate rings;
        for (const bp_graph *graph : all) {
            const Plan plan(*graph, static_cast<const Card *>(device->context)->hardware.path);
            scratch = std::max(scratch, plan.scratch_bytes);
            rings.add({*graph, plan.phases, Weight::matrix_bytes});
        }
        estimate->device = kDriverBytes + scratch + rings.bytes +
                           plugin::stored_bytes(all, Weight::device_bytes, Cache::bytes);
        estimate->host = 2 * (Session::kUploadBytes + plugin::max_port_bytes(all));
    });
}

Program::Program(Session &session, const bp_graph &graph, const std::vector<Weight *> &weights,
                 const std::vector<Cache *> &caches)
    : session_(session), plan_(graph, session.card().hardware.path),
      inputs_(plugin::ports(graph.inputs)), outputs_(plugin::ports(graph.outputs)),
      page_table_count_(graph.page_table_count),
      choices_(session.gpu(), sizeof(int32_t) * std::max(graph.max_tokens, graph.max_selected),
               Buffer::Place::kDevice) {
    plugin::require_support(graph, is_known);
    const Hardware &hardware = session.card().hardware;
    if (plan_.scratch_bytes > largest_allocation(hardware)) {
        throw plugin::Failure(
            BP_UNSUPPORTED,
            "a step needs more scratch memory than one buffer holds; use a smaller -b");
    }
    session.reserve_scratch(plan_.scratch_bytes);

    streamer_.emplace(session, graph, plan_.phases, weights);

    Assembly assembly{hardware, graph, plan_.updated, weights, caches, frequencies_};
    if (const bp_node *node = plugin::sampling_node(graph)) {
        sampling_node_ = *node;
        sampler_.emplace(session.gpu(), plan_.shapes[node->inputs[0]].width);
    }
    for (const plugin::Phase &phase : plan_.phases) {
        meters_.emplace_back(graph, phase);
        if (sampler_ && &phase == &plan_.phases.back()) {
            break;
        }
        streamer_->place(recorders_.size());
        assembly.received = plan_.handovers.received(recorders_.size());
        assembly.given = plan_.handovers.of_value(phase.writes.front());
        assembly.tail = phase.tail;
        recorders_.push_back(std::visit(
            [&](const auto &work) { return make_recorder(assembly, work); }, phase.work));
    }
}

void Program::start_profile() {
    if (session_.card().hardware.timestamp_bits == 0) {
        throw plugin::Failure(BP_UNSUPPORTED, "the GPU has no timestamps");
    }
    is_profiled_ = true;
}

void Program::submit(const bp_step &step) {
    const StepData data(step, page_table_count_, frequencies_);
    Pending &pending = pending_.emplace_back(Pending{session_.take_flight()});
    Flight &flight = *pending.flight;
    size_t upload_bytes = std::span(data.words).size_bytes();
    size_t download_bytes = 0;
    for (size_t port = 0; port < inputs_.size(); ++port) {
        upload_bytes += input_bytes(step, port);
    }
    for (size_t port = 0; port < outputs_.size(); ++port) {
        const size_t count = size_t{step.output_rows[port]} * plan_.shapes[outputs_[port]].width;
        download_bytes += pending.destinations.emplace_back(step.outputs[port], count).size_bytes();
    }
    flight.begin(upload_bytes, download_bytes);

    if (is_profiled_) {
        pending.spans = &span_log_.submit();
        flight.reserve_timestamps(static_cast<uint32_t>(meters_.size()) + 3);
        flight.timestamp();
    }

    send(step, data, flight);
    pending.end_span({.name = "upload", .kind = BP_SPAN_TRANSFER, .bytes = upload_bytes});
    const Frame frame{flight, plan_, step, data, session_.scratch().address(), choices_.address()};
    for (size_t phase = 0; phase < recorders_.size(); ++phase) {
        streamer_->prepare(phase, flight);
        recorders_[phase](frame);
        if (pending.spans || plan_.waves.ends_wave(phase)) { // a profile times each phase apart
            flight.barrier();
        }
        if (pending.spans) {
            pending.end_span(meters_[phase].span(step));
        }
    }
    fetch(pending, false);
    pending.end_span({.name = "download", .kind = BP_SPAN_TRANSFER, .bytes = download_bytes});
    if (sampler_) {
        pending.sampling_span = meters_.back().span(step);
        flight.flush();
    } else {
        flight.submit();
    }
}

// The logits have been downloaded by now, and no node reads them later. So they can be overwritten.
void Program::sample(std::span<const bp_sampling> rows) {
    const Pending &pending = pending_.back();
    if (!rows.empty()) {
        const Buffer &scratch = session_.scratch();
        const bp_node &node = sampling_node_.value();
        sampler_->record(*pending.flight, rows,
                         {.scores = scratch.address(plan_.offsets[node.inputs[0]]),
                          .work = scratch.address(plan_.workspace_offset),
                          .results = scratch.address(plan_.offsets[node.output]),
                          .choices = choices_.address()});
        fetch(pending, true);
    }
    pending.end_span(pending.sampling_span);
    pending.flight->submit();
}

void Program::Pending::end_span(const bp_span &span) const {
    if (spans) {
        spans->push_back(span);
        flight->timestamp();
    }
}

void Program::wait() {
    Pending &pending = pending_.front();
    pending.flight->wait();
    const auto *from = reinterpret_cast<const float *>(pending.flight->downloads());
    for (const std::span<float> destination : pending.destinations) {
        std::copy_n(from, destination.size(), destination.data());
        from += destination.size();
    }
    if (is_profiled_) {
        const std::vector<double> seconds = pending.flight->seconds();
        std::vector<bp_span> &spans = span_log_.wait();
        for (size_t i = 0; i < spans.size(); ++i) {
            spans[i].start = seconds[i];
            spans[i].duration = seconds[i + 1] - seconds[i];
        }
    }
    session_.return_flight(std::move(pending.flight));
    pending_.pop_front();
}

size_t Program::input_bytes(const bp_step &step, size_t port) const {
    const bp_value &shape = plan_.shapes[inputs_[port]];
    return sizeof(float) * bp_row_count(&shape, &step) * shape.width;
}

void Program::send(const bp_step &step, const StepData &data, Flight &flight) const {
    size_t staged = 0;
    const auto upload = [&](const void *from, size_t to, size_t bytes) {
        std::copy_n(static_cast<const std::byte *>(from), bytes, flight.uploads() + staged);
        flight.upload(staged, session_.scratch(), to, bytes);
        staged += bytes;
    };
    upload(data.words.data(), plan_.step_offset, std::span(data.words).size_bytes());
    for (size_t port = 0; port < inputs_.size(); ++port) {
        upload(step.inputs[port], plan_.offsets[inputs_[port]], input_bytes(step, port));
    }
    flight.transfer_barrier();
}

void Program::fetch(const Pending &pending, bool is_sampled) const {
    const uint32_t sampled = sampling_node_ ? sampling_node_->output : BP_NONE;
    bool has_waited = false;
    size_t staged = 0;
    for (size_t port = 0; port < outputs_.size(); ++port) {
        const size_t bytes = pending.destinations[port].size_bytes();
        if (bytes > 0 && (outputs_[port] == sampled) == is_sampled) {
            if (!std::exchange(has_waited, true)) {
                pending.flight->transfer_barrier();
            }
            pending.flight->download(session_.scratch(), plan_.offsets[outputs_[port]], staged,
                                     bytes);
        }
        staged += bytes;
    }
}

} // namespace backplane::vulkan
