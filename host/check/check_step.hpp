// Defines a step that owns its arrays, so that a case can change any of them.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "backplane/graph.h"

namespace backplane::check {

// Overwrites what a plugin has only borrowed, which shows up one that still reads it. Without
// volatile, the compiler drops stores to memory that is about to be freed.
template <typename... Elements>
void wipe(std::vector<Elements> &...arrays) {
    (std::fill_n(reinterpret_cast<volatile char *>(arrays.data()), std::span(arrays).size_bytes(),
                 0),
     ...);
}

// Holds the options of one row. The pointers of `filters` are not used.
struct Sampling {
    bp_sampling filters{.top_p = 1};
    std::vector<bp_adjustment> adjustments;
    std::vector<uint32_t> mask; // empty for none

    bp_sampling view() const;
};

// The fields are those of bp_step, and the last is for bp_plugin.sample.
struct Step {
    uint32_t sequence_count = 0;
    uint32_t page_stride = 0;
    std::vector<int32_t> tokens;
    std::vector<uint32_t> positions;
    std::vector<uint32_t> sequences;
    std::vector<uint32_t> selected;
    std::vector<uint32_t> page_tables;
    std::vector<std::vector<float>> inputs;
    std::vector<uint32_t> output_rows; // more rows than an output has stands for all of them
    std::vector<Sampling> sampling;    // by selected row
};

// Holds a copy of a step in the ABI's form. An array without elements is null, and the destructor
// wipes the others.
class LentStep {
public:
    explicit LentStep(Step step, std::vector<float *> outputs = {});
    ~LentStep();
    LentStep(const LentStep &) = delete;
    LentStep &operator=(const LentStep &) = delete;

    bp_step view() const;

private:
    Step step_;
    std::vector<const float *> inputs_;
    std::vector<float *> outputs_;
};

// Does the same for the options of a step's rows.
class LentSampling {
public:
    explicit LentSampling(std::vector<Sampling> rows);
    ~LentSampling();
    LentSampling(const LentSampling &) = delete;
    LentSampling &operator=(const LentSampling &) = delete;

    std::span<const bp_sampling> view() const { return views_; }

private:
    std::vector<Sampling> rows_;
    std::vector<bp_sampling> views_;
};

} // namespace backplane::check
