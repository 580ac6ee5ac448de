#include "program.hpp"

#include <cstring>
#include <numeric>

#include "backplane/scratch.hpp"
#include "latent_arguments.hpp"

namespace backplane::cuda {
namespace {

// Each takes about a megabyte, and a server may see every count of sequences.
constexpr size_t kMaxCaptures = 64;

// The stamp and the arrays of StepArrays, where each token can start a sequence and a run.
size_t step_bytes(size_t tokens, size_t selected, size_t page_entries) {
    return sizeof(uint32_t) * (6 * tokens + selected + 3 + page_entries);
}

size_t max_step_bytes(const bp_graph &graph) {
    return step_bytes(graph.max_tokens, graph.max_selected,
                      size_t{graph.page_table_count} * graph.max_sequences * graph.max_pages);
}

std::vector<uint32_t> sequence_starts(const bp_step &step) {
    std::vector<uint32_t> starts(step.sequence_count + 1);
    for (uint32_t token = 0; token < step.token_count; ++token) {
        starts[step.sequences[token] + 1] = token + 1;
    }
    return starts;
}

// Each sequence's kind of attention, as StepArrays has it.
struct AttentionLists {
    std::vector<uint32_t> decoded_tokens;
    std::vector<uint32_t> query_runs;

    AttentionLists(std::span<const uint32_t> starts, uint32_t most_decoded) {
        const size_t sequence_count = starts.size() - 1;
        if (starts.back() == sequence_count) { // each has one token
            return;
        }
        for (size_t i = 0; i < sequence_count; ++i) {
            const uint32_t end = starts[i + 1];
            const bool is_short = end - starts[i] <= most_decoded;
            for (uint32_t token = starts[i]; token < end; token += is_short ? 1 : kRunTokens) {
                if (is_short) {
                    decoded_tokens.push_back(token);
                } else {
                    query_runs.insert(query_runs.end(), {token, std::min(kRunTokens, end - token)});
                }
            }
        }
    }
};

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

// Returns whether a node keeps to the limits that some operations have.
bool fits_kernels(const bp_graph &graph, const bp_node &node) {
    switch (node.op) {
    case BP_OP_ATTENTION: {
        constexpr uint32_t kMaxListedPages = 1 << 21; // that a ListedOctet can name
        const bp_cache_info &cache = *bp_graph_cache(&graph, node.cache);
        return cache.head_size <= Cache::kLargestHead &&
               (!(node.flags & BP_ATTENTION_BY_BLOCKS) || cache.page_count <= kMaxListedPages);
    }
    case BP_OP_ENCODER_ATTENTION:
        return node.parameters.encoder.head_size <= Cache::kLargestHead;
    case BP_OP_CHOOSE_BLOCKS:
        return bp_graph_value(&graph, node.inputs[0])->width <= kMaxIndexerWidth;
    case BP_OP_ROUTE_EXPERTS:
        return bp_graph_value(&graph, node.inputs[0])->width <= kMaxExperts &&
               node.parameters.routing.group_count <= kMaxExpertGroups;
    case BP_OP_EXPERT_MATMUL:
    case BP_OP_EXPERT_SUM:
        return bp_graph_weight(&graph, node.weights[0])->depth <= kMaxExperts;
    case BP_OP_GATED_DELTA_RULE:
        return node.parameters.delta.key_size <= kLargestKey;
    }
    return true;
}

} // namespace

bool supports(const bp_device * /*device*/, const bp_graph *graph, const bp_node *node) {
    return plugin::is_known(*graph, *node,
                            {.operations = kOperations,
                             .knows_type = formats::is_known,
                             .quantized_caches = true,
                             .flags = plugin::kAllFlags,
                             .last_activation = BP_ACTIVATION_SIGMOID_ROOT}) &&
           fits_kernels(*graph, *node);
}

bp_status estimate(const bp_device *device, const bp_graph *const *graphs, uint32_t graph_count,
                   bp_memory_estimate *estimate, bp_error *error) {
    // Code, captured launches, and what the driver sets aside for them.
    constexpr uint64_t kDriverBytes = 64 << 20;
    return plugin::guarded(error, [&] {
        const std::span all(graphs, graph_count);
        size_t scratch = 0;
        plugin::RingEstimate rings;
        for (const bp_graph *graph : all) {
            const Plan plan(*graph, static_cast<const Card *>(device->context)->multiprocessors());
            scratch = std::max(scratch, plan.scratch_bytes);
            rings.add({*graph, plan.phases, Weight::matrix_bytes});
        }
        constexpr uint64_t kLaneBytes = Lanes::kCount * Lanes::kRunBytes;
        estimate->host = kLaneBytes + 2 * plugin::max_port_bytes(all);
        estimate->device = kDriverBytes + kLaneBytes + scratch + rings.bytes +
                           plugin::stored_bytes(all, Weight::device_bytes, Cache::bytes);
    });
}

Program::Program(Session &session, const bp_graph &graph, const std::vector<Weight *> &weights,
                 const std::vector<Cache *> &caches)
    : session_(session), plan_(graph, session.card().multiprocessors()),
      inputs_(plugin::ports(graph.inputs)), outputs_(plugin::ports(graph.outputs)),
      page_table_count_(graph.page_table_count) {
    plugin::require_support(graph, supports);
    const Context::Scope scope(session.context());
    session.reserve_scratch(plan_.scratch_bytes);
    step_arrays_ = session.allocate_zeros(max_step_bytes(graph));
    choices_ =
        session.allocate_zeros(sizeof(int32_t) * std::max(graph.max_tokens, graph.max_selected));
    counters_ = session.allocate_zeros(sizeof(uint32_t) * plan_.counter_count);
    if (const uint32_t rank = plan_.updated.largest_rank()) {
        stamped_ = session.allocate_zeros(sizeof(uint64_t) * kMaxSingleParts * rank);
    }

    if (!streamer_.emplace(session, graph, plan_.phases, weights).streams()) {
        streamer_.reset();
    }

    Assembly assembly{session, graph, plan_, weights, caches, plugin::last_top_k(graph)};
    if (const bp_node *node = plugin::sampling_node(graph)) {
        sampler_.emplace(session, *node);
    }
    if (assembly.last_top_k != BP_NONE) {
        ranked_rows_.emplace(graph, assembly.last_top_k);
    }
    for (const plugin::Phase &phase : plan_.phases) {
        const size_t begin = assembly.launches.size();
        if (const size_t index = metered_.size(); streamer_) {
            streamer_->place(index);
            assembly.launches.emplace_back(
                [this, index](const Frame &) { streamer_->prepare(index); });
        }
        assembly.tail = phase.tail;
        if (!sampler_ || &phase != &plan_.phases.back()) {
            std::visit([&](const auto &work) { add_launches(assembly, work); }, phase.work);
        }
        metered_.push_back({{graph, phase}, begin, assembly.launches.size()});
    }
    launches_ = std::move(assembly.launches);
    if (!streamer_) {
        carry_ = assembly.kernel("weights", "carry");
        carry_->is_modern = false; // it must not start early, as it never waits
    }
    check(session.driver().cuStreamSynchronize(session.stream()), "load the weights");
}

void Program::submit(const bp_step &step) {
    const Context::Scope scope(session_.context());
    Flight &flight = flights_.emplace_back(session_.take_flight());
    if (timer_) {
        queue_timed(step, flight);
    } else {
        Carrier carrier(session_, carry_ ? &*carry_ : nullptr);
        const Frame &frame = frame_.emplace(send_step(step, flight, carrier));
        send_inputs(step, flight, carrier);
        carrier.finish();
        if (!streamer_ && frame.run_count == 0) {
            replay(frame);
        } else {
            launch_all(frame);
        }
        fetch_outputs(step, flight);
    }
    if (!sampler_) {
        end_step(flight);
    }
}

void Program::sample(std::span<const bp_sampling> rows) {
    const Context::Scope scope(session_.context());
    Flight &flight = flights_.back();
    sampler_->launch(*frame_, rows, flight);
    copy_outputs(flight, true);
    if (timer_) {
        timer_->end_span(sample_span_);
    }
    end_step(flight);
}

void Program::end_step(const Flight &flight) const {
    check(session_.driver().cuEventRecord(flight.done.get(), session_.stream()), "queue a step");
}

void Program::wait() {
    const Context::Scope scope(session_.context());
    Flight &flight = flights_.front();
    check(session_.driver().cuEventSynchronize(flight.done.get()), "finish a step");
    if (timer_) {
        timer_->collect();
    }
    for (const auto &[value, pinned, to] : flight.deliveries) {
        std::copy_n(pinned, to.size(), to.data());
    }
    session_.return_flight(std::move(flight));
    flights_.pop_front();
}

// Never replayed, since each step in flight needs events of its own.
void Program::queue_timed(const bp_step &step, Flight &flight) {
    timer_->begin_step();
    Carrier carrier(session_, nullptr);
    const Frame &frame = frame_.emplace(send_step(step, flight, carrier));
    const size_t sent =
        step_bytes(step.token_count, step.selected_count,
                   size_t{page_table_count_} * step.sequence_count * step.page_stride) +
        send_inputs(step, flight, carrier);
    timer_->end_span({.name = "copy to the card", .kind = BP_SPAN_TRANSFER, .bytes = sent});
    for (const plugin::MeteredPhase &phase : metered_) {
        for (size_t i = phase.begin; i < phase.end; ++i) {
            launches_[i](frame);
        }
        if (sampler_ && &phase == &metered_.back()) {
            sample_span_ = phase.meter.span(step);
        } else {
            timer_->end_span(phase.meter.span(step));
        }
    }
    const size_t fetched = fetch_outputs(step, flight);
    timer_->end_span({.name = "copy from the card", .kind = BP_SPAN_TRANSFER, .bytes = fetched});
}

// Only the page tables, which come last, change their size between steps that share a capture.
Frame Program::send_step(const bp_step &step, Flight &flight, Carrier &carrier) {
    const std::vector<uint32_t> starts = sequence_starts(step);
    const auto [decoded, runs] = AttentionLists(starts, plan_.most_decoded);
    const size_t page_entries =
        step.page_tables ? size_t{page_table_count_} * step.sequence_count * step.page_stride : 0;
    std::byte *packed = flight.arrays.reserve(
        session_.context(), step_bytes(step.token_count, step.selected_count, page_entries));
    size_t bytes = 0;
    const auto pack = [&]<class Word>(const Word *words, size_t count) {
        std::copy_n(words, count, reinterpret_cast<Word *>(packed + bytes));
        return step_arrays_.pointer<const Word>(std::exchange(bytes, bytes + count * sizeof(Word)));
    };
    const uint32_t *stamp = pack(&stamp_, 1);
    stamp_ += static_cast<uint32_t>(launches_.size());
    const StepArrays arrays{.tokens = pack(step.tokens, step.token_count),
                            .positions = pack(step.positions, step.token_count),
                            .sequences = pack(step.sequences, step.token_count),
                            .sequence_starts = pack(starts.data(), starts.size()),
                            .selected = pack(step.selected, step.selected_count),
                            .decoded_tokens = pack(decoded.data(), decoded.size()),
                            .query_runs = pack(runs.data(), runs.size()),
                            .page_stride = pack(&step.page_stride, 1),
                            .page_tables = pack(step.page_tables, page_entries),
                            .choices = choices_.pointer<int32_t>(),
                            .sequence_count = step.sequence_count,
                            .most_decoded = plan_.most_decoded};
    if (!runs.empty()) {
        carrier.use_copy_engine();
    }
    carrier.send(step_arrays_.address(), packed, bytes, "send a step");

    uint32_t longest_sequence = 0;
    for (uint32_t i = 0; i < step.sequence_count; ++i) {
        longest_sequence = std::max(longest_sequence, starts[i + 1] - starts[i]);
    }
    uint32_t longest_context = 0;
    for (size_t i = 0; i < runs.size(); i += 2) {
        longest_context = std::max(longest_context, step.positions[runs[i]] + runs[i + 1]);
    }
    const uint64_t position_sum =
        std::accumulate(step.positions, step.positions + step.token_count, uint64_t{0});
    return {.session = session_,
            .plan = plan_,
            .step = arrays,
            .counters = counters_.pointer<uint32_t>(),
            .stamp = stamp,
            .stamped = stamped_.pointer<uint64_t>(),
            .token_count = step.token_count,
            .selected_count = step.selected_count,
            .ranked_count = ranked_rows_ ? ranked_rows_->in(step) : 0,
            .decoded_count = static_cast<uint32_t>(decoded.size()),
            .run_count = static_cast<uint32_t>(runs.size() / 2),
            .longest_sequence = longest_sequence,
            .mean_position = static_cast<uint32_t>(position_sum / std::max(step.token_count, 1U)),
            .longest_context = longest_context};
}

size_t Program::send_inputs(const bp_step &step, Flight &flight, Carrier &carrier) {
    const auto bytes_of = [&](uint32_t value) {
        const bp_value &shape = plan_.values[value].shape;
        return sizeof(float) * bp_row_count(&shape, &step) * shape.width;
    };
    size_t total = 0;
    for (const uint32_t value : inputs_) {
        total += bytes_of(value);
    }
    std::byte *pinned = flight.inputs.reserve(session_.context(), total);
    for (size_t i = 0; i < inputs_.size(); ++i) {
        if (const size_t bytes = bytes_of(inputs_[i])) {
            std::memcpy(pinned, step.inputs[i], bytes);
            const CUdeviceptr to = session_.scratch().address(plan_.values[inputs_[i]].offset);
            carrier.send(to, pinned, bytes, "send an input");
            pinned += bytes;
        }
    }
    return total;
}

size_t Program::fetch_outputs(const bp_step &step, Flight &flight) {
    const auto destination = [&](size_t i) {
        return std::span(step.outputs[i],
                         size_t{step.output_rows[i]} * plan_.values[outputs_[i]].shape.width);
    };
    size_t total = 0;
    for (size_t i = 0; i < outputs_.size(); ++i) {
        total += destination(i).size_bytes();
    }
    auto *pinned = reinterpret_cast<float *>(flight.outputs.reserve(session_.context(), total));
    flight.deliveries.clear();
    for (size_t i = 0; i < outputs_.size(); ++i) {
        const std::span<float> to = destination(i);
        flight.deliveries.push_back({outputs_[i], std::exchange(pinned, pinned + to.size()), to});
    }
    copy_outputs(flight, false);
    return total;
}

void Program::copy_outputs(const Flight &flight, bool sampled) const {
    Carrier carrier(session_, carry_ ? &*carry_ : nullptr);
    for (const auto &[value, pinned, to] : flight.deliveries) {
        if (!to.empty() && sampled == (sampler_ && value == sampler_->output())) {
            const CUdeviceptr from = session_.scratch().address(plan_.values[value].offset);
            carrier.fetch(pinned, from, to.size_bytes(), "fetch an output");
        }
    }
    carrier.finish();
}

void Program::launch_all(const Frame &frame) const {
    for (const Launch &launch : launches_) {
        launch(frame);
    }
}

void Program::replay(const Frame &frame) {
    const std::array counts{frame.token_count, frame.selected_count, frame.ranked_count,
                            frame.step.sequence_count, frame.longest_sequence};
    if (captured_scratch_ != session_.scratch().address() ||
        (captures_.size() == kMaxCaptures && !captures_.contains(counts))) {
        captures_.clear(); // the driver keeps one that is still running until it ends
        captured_scratch_ = session_.scratch().address();
    }
    Owned<CUgraphExec> &captured = captures_[counts];
    if (!captured) {
        captured = capture(frame);
    }
    check(session_.driver().cuGraphLaunch(captured.get(), session_.stream()), "launch a step");
}

Owned<CUgraphExec> Program::capture(const Frame &frame) const {
    const Driver &driver = session_.driver();
    check(driver.cuStreamBeginCapture(session_.stream(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
          "capture a step");
    CUgraph graph = nullptr;
    try {
        launch_all(frame);
    } catch (...) {
        if (driver.cuStreamEndCapture(session_.stream(), &graph) == CUDA_SUCCESS) {
            driver.cuGraphDestroy(graph);
        }
        throw;
    }
    check(driver.cuStreamEndCapture(session_.stream(), &graph), "capture a step");
    const Owned<CUgraph> owned(graph, {&session_.context(), driver.cuGraphDestroy});

    CUgraphExec executable = nullptr;
    check(driver.cuGraphInstantiateWithFlags(&executable, graph, 0), "prepare a captured step");
    return {executable, {&session_.context(), driver.cuGraphExecDestroy}};
}

} // namespace backplane::cuda
