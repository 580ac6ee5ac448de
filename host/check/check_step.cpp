#include "check_step.hpp"

#include <utility>

namespace backplane::check {

bp_sampling Sampling::view() const {
    bp_sampling row = filters;
    row.adjustment_count = static_cast<uint32_t>(adjustments.size());
    row.adjustments = adjustments.empty() ? nullptr : adjustments.data();
    row.mask = mask.empty() ? nullptr : mask.data();
    return row;
}

LentStep::LentStep(Step step, std::vector<float *> outputs)
    : step_(std::move(step)), outputs_(std::move(outputs)) {
    for (const std::vector<float> &input : step_.inputs) {
        inputs_.push_back(input.empty() ? nullptr : input.data());
    }
}

LentStep::~LentStep() {
    wipe(step_.tokens, step_.positions, step_.sequences, step_.selected, step_.page_tables,
         step_.output_rows, inputs_, outputs_);
    for (std::vector<float> &input : step_.inputs) {
        wipe(input);
    }
}

bp_step LentStep::view() const {
    return {.struct_size = sizeof(bp_step),
            .token_count = static_cast<uint32_t>(step_.tokens.size()),
            .sequence_count = step_.sequence_count,
            .selected_count = static_cast<uint32_t>(step_.selected.size()),
            .page_stride = step_.page_stride,
            .tokens = step_.tokens.data(),
            .positions = step_.positions.data(),
            .sequences = step_.sequences.data(),
            .selected = step_.selected.empty() ? nullptr : step_.selected.data(),
            .page_tables = step_.page_tables.data(),
            .inputs = inputs_.data(),
            .output_rows = step_.output_rows.data(),
            .outputs = outputs_.data()};
}

LentSampling::LentSampling(std::vector<Sampling> rows) : rows_(std::move(rows)) {
    for (const Sampling &row : rows_) {
        views_.push_back(row.view());
    }
}

LentSampling::~LentSampling() {
    wipe(views_);
    for (Sampling &row : rows_) {
        wipe(row.adjustments, row.mask);
    }
}

} // namespace backplane::check
