// Runs a graph that takes each sequence whole, in one step, and keeps nothing afterwards: a model
// that embeds text, or the tower for images.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string_view>

#include "engine_options.hpp"
#include "executor.hpp"
#include "placement.hpp"

namespace backplane {

struct EncoderLimits {
    uint32_t length = 0;    // the tokens of the longest sequence
    uint32_t tokens = 0;    // of a step; never fewer than `length`
    uint32_t sequences = 1; // of a step
    uint32_t selected = 1;  // of a step; never fewer than `sequences`
};

// A sequence's rows of one input port: one for each token, or for each selected token.
struct EncoderInput {
    std::string_view port;
    std::span<const float> rows;
};

// Its positions count from 0. The spans are borrowed until `submit` returns.
struct EncoderSequence {
    uint32_t length = 0;
    std::span<const int32_t> tokens;      // `length` ids, or none if the graph embeds none
    std::span<const uint32_t> selected;   // places in this sequence
    std::span<const EncoderInput> inputs; // a port that is left out gets zeros
};

// The results of one step.
class EncoderOutputs {
public:
    // Returns a sequence's rows of that port: one for each token, or for each selected token.
    std::span<const float> rows(std::string_view port, size_t sequence = 0) const;

private:
    friend class Encoder;

    struct Matrix {
        bp_value shape{};
        std::vector<float> numbers; // which never shrinks
    };

    const Subgraph *ports_ = nullptr;
    std::vector<Matrix> matrices_; // by port

    // By BP_ROWS_*, the first row of each sequence, and then the number of rows.
    std::array<std::vector<uint32_t>, 2> first_rows_;
};

// Sequences lie side by side in a step, with no padding. The graph usually has no caches. If it has
// some, as a language model that embeds text does, each step uses their pages afresh.
class Encoder {
public:
    // Of `options`, only the threads, the sessions and the choice of layers for the GPUs count. The
    // files of the model's weights stay open, and the ModelGraph itself need not be kept.
    Encoder(const ModelGraph &model, const std::vector<Device> &devices, EngineOptions options,
            const EncoderLimits &limits);

    // Says where such an encoder would go, and what memory it would take there.
    static Placement plan(const ModelGraph &model, const std::vector<Device> &devices,
                          EngineOptions options, const EncoderLimits &limits);

    const EncoderLimits &limits() const { return limits_; }
    Executor &executor() { return *executor_; }
    const Executor &executor() const { return *executor_; }

    // Returns whether it pays to submit a second step before waiting for the first.
    bool can_run_ahead() const { return capacity_.can_run_ahead; }

    // Counts what the sequences of a step take.
    struct Load {
        uint64_t tokens = 0;
        uint64_t sequences = 0;
        uint64_t selected = 0;
        uint64_t pages = 0;

        Load with(uint32_t length, size_t selected_count) const;
    };
    bool fits(const Load &load) const;

    // Throws std::invalid_argument, in words for the user, for an id that has no embedding. Any
    // thread may call it.
    void check_tokens(std::span<const int32_t> tokens) const;

    // Begins a step. Two may be in flight.
    void submit(std::span<const EncoderSequence> sequences, uint32_t subgraph = 0);

    // Returns the results of the oldest step, which are valid until the second submit after its
    // own.
    const EncoderOutputs &wait();

private:
    void check(std::span<const EncoderSequence> sequences, uint32_t subgraph) const;
    void pack_tokens(std::span<const EncoderSequence> sequences, EncoderOutputs &results);
    void pack_inputs(std::span<const EncoderSequence> sequences, const EncoderOutputs &results);
    uint32_t assign_pages(std::span<const EncoderSequence> sequences);

    std::vector<Subgraph> subgraphs_;
    std::vector<bp_value> values_;
    std::vector<PageGroup> page_groups_;
    uint32_t vocabulary_size_;
    std::array<EncoderOutputs, 2> results_; // before the executor, which writes to them
    std::unique_ptr<Executor> executor_;
    Capacity capacity_;
    EncoderLimits limits_;
    uint64_t submitted_ = 0;
    uint64_t waited_ = 0;

    // These back a bp_step, and are kept so that their memory is used again.
    std::vector<int32_t> tokens_;
    std::vector<uint32_t> positions_;
    std::vector<uint32_t> sequences_;
    std::vector<uint32_t> selected_;
    std::vector<uint32_t> page_tables_;
    std::vector<std::vector<float>> inputs_;
};

} // namespace backplane
