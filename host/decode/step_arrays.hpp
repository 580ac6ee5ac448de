// The arrays behind a bp_step of a language model. They are kept, so that their memory is used
// again.
#pragma once

#include <stdexcept>
#include <string_view>

#include "prediction.hpp"
#include "sequences.hpp"

namespace backplane {

// Pages and devices may be left in any state once a step is under way, so a lack of memory must not
// look like the one that changes nothing.
template <class Work>
void past_return(Work work) {
    try {
        work();
    } catch (const std::bad_alloc &) {
        throw std::runtime_error("the host ran out of memory in the middle of a step");
    }
}

// The first rows of one output port.
struct OutputRows {
    // Returns nothing for a row that was not asked for.
    std::span<const float> row(size_t index) const;

    uint32_t rows = 0;
    size_t width = 0;
    std::vector<float> numbers; // which never shrinks
};

// What a step has said of its selected rows.
struct StepResults {
    Prediction prediction(size_t row) const {
        return {top_k.row(row), logits.row(row), sample.row(row), hidden.row(row)};
    }

    uint32_t subgraph = 0;
    uint32_t rows = 0;
    OutputRows logits;
    OutputRows top_k;
    OutputRows sample;
    OutputRows hidden;
};

// Only `begin` and `ask_for` allocate.
class StepArrays {
public:
    explicit StepArrays(const GraphLimits &limits);

    // Begins a step of so many sequences, whose page tables have `page_stride` entries.
    void begin(const Subgraph &ports, const Sequences &sequences, size_t sequence_count,
               uint32_t page_stride);

    // Has the step write its first rows of that port.
    void ask_for(std::string_view port, uint32_t rows, size_t width, OutputRows &output);

    // Adds a sequence's tokens, of which the last `selected` are, and its page tables as they are
    // now.
    void add(const Sequences &sequences, uint32_t sequence, uint32_t first_position,
             std::span<const int32_t> tokens, uint32_t selected);

    bp_step view(const float *const *inputs) const;

private:
    const Subgraph *ports_ = nullptr;
    uint32_t sequence_count_ = 0;
    uint32_t page_stride_ = 0;
    std::vector<int32_t> tokens_;
    std::vector<uint32_t> positions_;
    std::vector<uint32_t> sequences_;
    std::vector<uint32_t> selected_;
    std::vector<uint32_t> page_tables_; // [group][sequence][page]
    std::vector<uint32_t> output_rows_;
    std::vector<float *> outputs_;
};

} // namespace backplane
