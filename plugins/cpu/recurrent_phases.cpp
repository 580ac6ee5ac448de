// The operations with a state. A task takes one part of one sequence's state, some channels or a
// head, through all the tokens that the sequence has in the step.
#include <algorithm>
#include <cmath>

#include "phase.hpp"

namespace backplane::cpu {
namespace {

// Their taps and last rows stay in the L1 cache from token to token.
constexpr uint32_t kTaskChannels = 256;

class RecurrentPhase : public Phase {
public:
    RecurrentPhase(Assembly &assembly, const bp_node &node, uint32_t part_count)
        : session_(assembly.session), node_(node), cache_(*assembly.caches[node.cache]),
          part_count_(part_count) {}

    void prepare(const Frame &frame) final { sequences_ = token_ranges(frame.step); }

    void run(const Frame &frame, Worker &worker) final {
        worker.share(sequences_.size() * part_count_, [&](uint32_t task) {
            const uint32_t sequence = task / part_count_;
            const uint32_t part = task % part_count_;
            const TokenRange tokens = sequences_[sequence];
            float *state = cache_.state(frame.step, sequence);
            if (!(node_.flags & BP_STATE_HISTORY) ||
                !bp_wants_history(&frame.step, cache_.info().page_table, sequence, tokens.count)) {
                run_part(frame, tokens, part, state, worker);
                return;
            }
            for (uint32_t done = 0; done < tokens.count; ++done) {
                if (done != 0) {
                    copy_part(part, state, cache_.state(frame.step, sequence, tokens.count - done));
                }
                run_part(frame, {tokens.first + done, 1}, part, state, worker);
            }
        });
    }

protected:
    virtual void run_part(const Frame &frame, TokenRange tokens, uint32_t part, float *state,
                          const Worker &worker) const = 0;

    // A part is a head, unless an operation says otherwise.
    virtual void copy_part(uint32_t head, const float *from, float *to) const {
        const size_t size = cache_.info().head_size;
        std::copy_n(from + head * size, size, to + head * size);
    }

    Session &session_;
    bp_node node_;
    Cache &cache_;

private:
    uint32_t part_count_;
    std::vector<TokenRange> sequences_;
};

// The state is the last rows of the input, oldest first.
class ConvolutionPhase : public RecurrentPhase {
public:
    ConvolutionPhase(Assembly &assembly, const bp_node &node, const bp_cache_info &state)
        : RecurrentPhase(assembly, node, divide_up(state.head_size, kTaskChannels)),
          width_(state.head_size), kept_rows_(state.head_count),
          dilation_(node.flags & BP_CONVOLUTION_DILATED ? node.parameters.convolution.dilation : 1),
          tap_count_(kept_rows_ / dilation_ + 1), taps_(width_ * tap_count_),
          biases_(assembly.vector(node.weights[1])) {
        const float *by_channel = assembly.vector(node.weights[0]);
        for (size_t i = 0; i < taps_.size(); ++i) {
            taps_[i] = by_channel[i % width_ * tap_count_ + i / width_];
        }
    }

private:
    void run_part(const Frame &frame, TokenRange tokens, uint32_t part, float *state,
                  const Worker & /*worker*/) const override {
        const size_t first = size_t{part} * kTaskChannels;
        const auto channels =
            static_cast<uint32_t>(std::min<size_t>(kTaskChannels, width_ - first));
        const auto kept = [&](uint32_t row) { return state + row * width_ + first; };
        if (frame.step.positions[tokens.first] == 0) {
            for (uint32_t row = 0; row < kept_rows_; ++row) {
                std::fill_n(kept(row), channels, 0.0f);
            }
        }

        // The kept rows, and then the step's.
        const auto history = [&](uint32_t row) -> const float * {
            return row < kept_rows_
                       ? kept(row)
                       : frame.values[node_.inputs[0]].row(tokens.first + row - kept_rows_) + first;
        };
        Convolution convolution{.taps = taps_.data() + first,
                                .biases = biases_ ? biases_ + first : nullptr,
                                .tap_stride = width_,
                                .tap_count = tap_count_,
                                .channels = channels,
                                .activation = node_.parameters.activation.function};
        for (uint32_t token = 0; token < tokens.count; ++token) {
            for (uint32_t tap = 0; tap < convolution.tap_count; ++tap) {
                convolution.rows[tap] = history(token + tap * dilation_);
            }
            session_.kernels.convolve(convolution,
                                      frame.values[node_.output].row(tokens.first + token) + first);
        }
        for (uint32_t row = 0; row < kept_rows_; ++row) {
            std::copy_n(history(tokens.count + row), channels, kept(row));
        }
    }

    void copy_part(uint32_t part, const float *from, float *to) const override {
        const size_t first = size_t{part} * kTaskChannels;
        for (size_t at = first; at < kept_rows_ * width_; at += width_) {
            std::copy_n(from + at, std::min<size_t>(kTaskChannels, width_ - first), to + at);
        }
    }

    size_t width_;
    uint32_t kept_rows_;
    uint32_t dilation_;
    uint32_t tap_count_;
    std::vector<float> taps_; // [tap][channel]
    const float *biases_;
};

float softplus(float x) {
    return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x)));
}

class DeltaRulePhase : public RecurrentPhase {
public:
    DeltaRulePhase(Assembly &assembly, const bp_node &node, const bp_cache_info &state)
        : RecurrentPhase(assembly, node, state.head_count),
          decay_rates_(assembly.vector(node.weights[0])),
          step_biases_(assembly.vector(node.weights[1])) {
        session_.reserve_worker_scratch(sizeof(float) * 3 * kDeltaChunk *
                                        node.parameters.delta.key_size);
    }

private:
    void run_part(const Frame &frame, TokenRange tokens, uint32_t head, float *state,
                  const Worker &worker) const override {
        const auto [key_heads, key_size, order, epsilon] = node_.parameters.delta;
        const bp_cache_info &info = cache_.info();
        const uint32_t value_size = info.head_size / key_size;
        const size_t pair =
            order == BP_HEADS_TILED ? head % key_heads : head / (info.head_count / key_heads);
        const size_t keys_width = size_t{key_heads} * key_size;
        const Matrix &in = frame.values[node_.inputs[0]];
        const Matrix &out = frame.values[node_.output];

        DeltaChunk chunk{.state = state + size_t{head} * info.head_size,
                         .key_size = key_size,
                         .value_size = value_size,
                         .epsilon = epsilon,
                         .in_stride = in.width,
                         .out_stride = out.width,
                         .scratch = session_.worker_scratch[worker.index()].data<float>()};
        if (frame.step.positions[tokens.first] == 0) {
            std::fill_n(chunk.state, info.head_size, 0.0f);
        }
        const uint32_t end = tokens.first + tokens.count;
        for (uint32_t first = tokens.first; first < end; first += chunk.tokens) {
            chunk.tokens = std::min(session_.kernels.delta_chunk, end - first);
            chunk.queries = in.row(first) + pair * key_size;
            chunk.keys = chunk.queries + keys_width;
            chunk.values = in.row(first) + 2 * keys_width + size_t{head} * value_size;
            chunk.out = out.row(first) + size_t{head} * value_size;
            for (uint32_t i = 0; i < chunk.tokens; ++i) {
                const float step = frame.values[node_.inputs[1]].row(first + i)[head];
                const float strength = frame.values[node_.inputs[2]].row(first + i)[head];
                chunk.decays[i] =
                    std::exp(decay_rates_[head] * softplus(step + step_biases_[head]));
                chunk.strengths[i] = 1 / (1 + std::exp(-strength));
            }
            session_.kernels.delta_rule(chunk);
        }
    }

    const float *decay_rates_;
    const float *step_biases_;
};

class ScanPhase : public RecurrentPhase {
public:
    ScanPhase(Assembly &assembly, const bp_node &node, const bp_cache_info &state)
        : RecurrentPhase(assembly, node, state.head_count),
          decay_rates_(assembly.vector(node.weights[0])),
          step_biases_(assembly.vector(node.weights[1])), skips_(assembly.vector(node.weights[2])) {
    }

private:
    void run_part(const Frame &frame, TokenRange tokens, uint32_t head, float *state,
                  const Worker & /*worker*/) const override {
        const auto [groups, state_size, least_step] = node_.parameters.scan;
        const bp_cache_info &info = cache_.info();
        const size_t group = head / (info.head_count / groups);
        const Matrix &in = frame.values[node_.inputs[0]];
        const Matrix &out = frame.values[node_.output];

        ScanChunk chunk{.state = state + size_t{head} * info.head_size,
                        .state_size = state_size,
                        .head_size = info.head_size / state_size,
                        .skip = skips_[head],
                        .in_stride = in.width,
                        .out_stride = out.width};
        if (frame.step.positions[tokens.first] == 0) {
            std::fill_n(chunk.state, info.head_size, 0.0f);
        }
        const size_t column = size_t{head} * chunk.head_size;
        const uint32_t end = tokens.first + tokens.count;
        for (uint32_t first = tokens.first; first < end; first += chunk.tokens) {
            chunk.tokens = std::min(session_.kernels.delta_chunk, end - first);
            chunk.inputs = in.row(first) + column;
            chunk.b = in.row(first) + out.width + group * state_size;
            chunk.c = chunk.b + size_t{groups} * state_size;
            chunk.out = out.row(first) + column;
            for (uint32_t i = 0; i < chunk.tokens; ++i) {
                const float step = frame.values[node_.inputs[1]].row(first + i)[head];
                chunk.steps[i] = std::max(softplus(step + step_biases_[head]), least_step);
                chunk.decays[i] = std::exp(decay_rates_[head] * chunk.steps[i]);
            }
            session_.kernels.scan(chunk);
        }
    }

    const float *decay_rates_;
    const float *step_biases_;
    const float *skips_;
};

} // namespace

std::unique_ptr<Phase> make_recurrent_phase(Assembly &assembly, const bp_node &node) {
    const bp_cache_info &state = assembly.caches[node.cache]->info();
    if (node.op == BP_OP_CAUSAL_CONVOLUTION) {
        return std::make_unique<ConvolutionPhase>(assembly, node, state);
    }
    if (node.op == BP_OP_SELECTIVE_SCAN) {
        return std::make_unique<ScanPhase>(assembly, node, state);
    }
    return std::make_unique<DeltaRulePhase>(assembly, node, state);
}

} // namespace backplane::cpu
