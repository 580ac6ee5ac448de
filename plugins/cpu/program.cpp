#include "program.hpp"

#include <algorithm>
#include <chrono>

#include "backplane/adapter.hpp"

namespace backplane::cpu {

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

bool supports(const bp_device * /*device*/, const bp_graph *graph, const bp_node *node) {
    return plugin::is_known(*graph, *node,
                            {.operations = kOperations,
                             .knows_type = formats::is_known,
                             .quantized_caches = true,
                             .flags = plugin::kAllFlags,
                             .last_activation = BP_ACTIVATION_SIGMOID_ROOT});
}

bp_status estimate(const bp_device * /*device*/, const bp_graph *const *graphs,
                   uint32_t graph_count, bp_memory_estimate *estimate, bp_error *error) {
    return plugin::guarded(error, [&] {
        const std::span all(graphs, graph_count);
        estimate->device = plugin::stored_bytes(all, Weight::resident_bytes, Cache::bytes);

        // The inputs of a matmul, normalized or rounded, take no more than the values themselves.
        uint64_t values = 0;
        for (const bp_graph *graph : all) {
            values = std::max(values, plugin::lay_out_scratch(*graph, plugin::fuse(*graph)).bytes);
        }
        estimate->device += 2 * values;
    });
}

Program::Program(Session &session, const bp_graph &graph, const std::vector<Weight *> &weights,
                 const std::vector<Cache *> &caches)
    : session_(session), inputs_(plugin::ports(graph.inputs)),
      outputs_(plugin::ports(graph.outputs)), chosen_(plugin::choice_value(graph)),
      values_(graph.values.count) {
    plugin::require_support(graph, supports);

    // Strips come first, so that an embedding finds those of its table.
    for (uint32_t i = 0; i < graph.nodes.count; ++i) {
        if (const bp_node *node = bp_graph_node(&graph, i); node->op == BP_OP_MATMUL) {
            weights[node->weights[0]]->load_strips();
        }
    }

    const std::vector<plugin::Phase> fused = plugin::fuse(graph);
    const plugin::ScratchLayout layout = plugin::lay_out_scratch(graph, fused);
    session.values.reserve(layout.bytes);

    const auto add_slot = [&](uint32_t value) {
        slots_.push_back({value, *bp_graph_value(&graph, value), layout.offsets[value]});
    };
    std::ranges::for_each(inputs_, add_slot);
    if (const bp_node *node = plugin::sampling_node(graph)) {
        logits_ = node->inputs[0];
        sampler_.emplace(session, bp_graph_value(&graph, logits_)->width);
    }
    Assembly assembly{session, graph, weights, caches};
    for (const plugin::Phase &phase : fused) {
        const size_t begin = assembly.phases.size();
        if (!sampler_ || &phase != &fused.back()) {
            std::visit([&](const auto &work) { add_phase(assembly, work); }, phase.work);
        }
        metered_.push_back({{graph, phase}, begin, assembly.phases.size()});
        std::ranges::for_each(phase.writes, add_slot);
    }
    phases_ = std::move(assembly.phases);
    plan_reads();
}

void Program::plan_reads() {
    for (uint32_t worker = 0; worker < session_.pool.size(); ++worker) {
        ReadAhead &reads = reads_.emplace_back();
        for (const auto &phase : phases_) {
            phase->plan_reads(worker, reads);
            reads.end_phase();
        }
    }
}

void Program::run_phases(size_t begin, size_t end, const Frame &frame, Worker &worker) {
    // A longer step is bound by arithmetic, shares its tasks otherwise, and needs its cache.
    ReadAhead &reads = reads_[worker.index()];
    if (frame.step.token_count < kMinTileTokens) {
        worker.begin_short_step(reads);
    }
    for (size_t phase = begin; phase < end; ++phase) {
        reads.begin_phase(phase);
        phases_[phase]->run(frame, worker);
    }
    worker.end_step();
}

void Program::submit(const bp_step &step) {
    bind_values(step);
    resolve_tokens(step);
    const Frame frame{step, tokens_, values_};
    for (const auto &phase : phases_) {
        phase->prepare(frame);
    }
    if (span_log_) {
        run_timed(frame);
    } else {
        session_.pool.run([&](Worker &worker) { run_phases(0, phases_.size(), frame, worker); });
    }
    if (!sampler_) {
        deliver();
    }
}

void Program::sample(std::span<const bp_sampling> rows) {
    const auto begun = std::chrono::steady_clock::now();
    if (!rows.empty()) {
        sampler_.value().run(values_[logits_], rows, values_[chosen_]);
    }
    if (last_span_) {
        last_span_->duration =
            std::chrono::duration<double>(std::chrono::steady_clock::now() - begun).count();
    }
    deliver();
}

void Program::wait() {
    if (span_log_) {
        span_log_->wait();
    }
}

// The workers meet at the end of every phase. The first to go on tells when that was, since any
// other may have lost its core for a while.
void Program::run_timed(const Frame &frame) {
    using Clock = std::chrono::steady_clock;
    std::vector<std::vector<double>> ends(session_.pool.size(),
                                          std::vector<double>(metered_.size()));
    const Clock::time_point begun = Clock::now();
    session_.pool.run([&](Worker &worker) {
        for (size_t index = 0; index < metered_.size(); ++index) {
            run_phases(metered_[index].begin, metered_[index].end, frame, worker);
            ends[worker.index()][index] =
                std::chrono::duration<double>(Clock::now() - begun).count();
        }
    });

    std::vector<bp_span> &spans = span_log_->submit();
    double start = 0;
    for (size_t index = 0; index < metered_.size(); ++index) {
        const auto of_phase = [&](const std::vector<double> &own) { return own[index]; };
        const double end = of_phase(*std::ranges::min_element(ends, {}, of_phase));
        bp_span &span = spans.emplace_back(metered_[index].meter.span(frame.step));
        span.start = start;
        span.duration = end - start;
        start = end;
        last_span_ = &span;
    }
}

// Inputs, and outputs that are wanted whole, are used where the host has them.
void Program::bind_values(const bp_step &step) {
    for (const Slot &slot : slots_) {
        values_[slot.index] = {reinterpret_cast<float *>(session_.values.data() + slot.offset),
                               bp_row_count(&slot.shape, &step), slot.shape.width};
    }
    for (size_t i = 0; i < inputs_.size(); ++i) {
        Matrix &input = values_[inputs_[i]];
        if (inputs_[i] == logits_) { // they are sampled when the host has taken them back
            std::copy_n(step.inputs[i], size_t{input.rows} * input.width, input.data);
        } else {
            input.data = const_cast<float *>(step.inputs[i]); // no phase writes an input
        }
    }
    destinations_.clear();
    for (size_t i = 0; i < outputs_.size(); ++i) {
        Matrix &output = values_[outputs_[i]];
        destinations_.emplace_back(step.outputs[i], size_t{step.output_rows[i]} * output.width);
        if (step.output_rows[i] == output.rows) {
            output.data = step.outputs[i];
        }
    }
}

void Program::resolve_tokens(const bp_step &step) {
    tokens_.assign(step.tokens, step.tokens + step.token_count);
    for (int32_t &token : tokens_) {
        if (token < 0 && chosen_ != BP_NONE) {
            token = choices_.at(BP_PREVIOUS_CHOICE(token));
        }
    }
}

void Program::deliver() {
    for (size_t i = 0; i < outputs_.size(); ++i) {
        const Matrix &value = values_[outputs_[i]];
        if (value.data != destinations_[i].data()) {
            std::copy_n(value.data, destinations_[i].size(), destinations_[i].data());
        }
    }
    if (chosen_ != BP_NONE) {
        const Matrix &best = values_[chosen_];
        choices_.resize(best.rows);
        for (uint32_t row = 0; row < best.rows; ++row) {
            choices_[row] = static_cast<int32_t>(best.row(row)[0]);
        }
    }
}

} // namespace backplane::cpu
