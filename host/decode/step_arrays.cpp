#include "step_arrays.hpp"

#include <algorithm>

namespace backplane {

std::span<const float> OutputRows::row(size_t index) const {
    return index < rows ? std::span(numbers).subspan(index * width, width)
                        : std::span<const float>();
}

StepArrays::StepArrays(const GraphLimits &limits) {
    tokens_.reserve(limits.max_tokens);
    for (auto *array : {&positions_, &sequences_, &selected_}) {
        array->reserve(limits.max_tokens);
    }
}

void StepArrays::begin(const Subgraph &ports, const Sequences &sequences, size_t sequence_count,
                       uint32_t page_stride) {
    ports_ = &ports;
    sequence_count_ = static_cast<uint32_t>(sequence_count);
    page_stride_ = page_stride;
    tokens_.clear();
    for (auto *array : {&positions_, &sequences_, &selected_}) {
        array->clear();
    }
    page_tables_.resize(sequences.group_count() * sequence_count * page_stride);
    output_rows_.assign(ports.outputs.size(), 0);
    outputs_.assign(ports.outputs.size(), nullptr);
}

void StepArrays::ask_for(std::string_view port, uint32_t rows, size_t width, OutputRows &output) {
    output.numbers.resize(std::max(output.numbers.size(), rows * width));
    output.rows = rows;
    output.width = width;
    if (rows != 0) {
        const size_t index = ports_->output_index(port);
        output_rows_[index] = rows;
        outputs_[index] = output.numbers.data();
    }
}

void StepArrays::add(const Sequences &sequences, uint32_t sequence, uint32_t first_position,
                     std::span<const int32_t> tokens, uint32_t selected) {
    const uint32_t index = sequences_.empty() ? 0 : sequences_.back() + 1;
    for (uint32_t i = 0; i < tokens.size(); ++i) {
        if (tokens.size() - i <= selected) {
            selected_.push_back(static_cast<uint32_t>(tokens_.size()));
        }
        tokens_.push_back(tokens[i]);
        positions_.push_back(first_position + i);
        sequences_.push_back(index);
    }

    // In the table of a state, the entry after its pages says that no more history is wanted.
    for (size_t group = 0; group < sequences.group_count(); ++group) {
        const std::span pages = sequences.pages(sequence, group);
        uint32_t *row = &page_tables_[(group * sequence_count_ + index) * page_stride_];
        std::copy_n(pages.begin(), std::min<size_t>(pages.size(), page_stride_), row);
        if (pages.size() < page_stride_) {
            row[pages.size()] = BP_NONE;
        }
    }
}

bp_step StepArrays::view(const float *const *inputs) const {
    return {.struct_size = sizeof(bp_step),
            .token_count = static_cast<uint32_t>(tokens_.size()),
            .sequence_count = sequence_count_,
            .selected_count = static_cast<uint32_t>(selected_.size()),
            .page_stride = page_stride_,
            .tokens = tokens_.data(),
            .positions = positions_.data(),
            .sequences = sequences_.data(),
            .selected = selected_.data(),
            .page_tables = page_tables_.data(),
            .inputs = inputs,
            .output_rows = output_rows_.data(),
            .outputs = outputs_.data()};
}

} // namespace backplane
