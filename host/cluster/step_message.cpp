#include "step_message.hpp"

#include <utility>

namespace backplane::cluster {
namespace {

size_t page_entry_count(const bp_step &step, size_t page_table_count) {
    return page_table_count * step.sequence_count * step.page_stride;
}

} // namespace

std::vector<uint32_t> pack_step(const bp_step &step, size_t page_table_count,
                                std::span<const PageCopy> copies) {
    std::vector<uint32_t> words = {step.token_count, step.sequence_count, step.selected_count,
                                   step.page_stride};
    const auto put = [&](const auto *array, size_t count) {
        words.insert(words.end(), array, array + count);
    };
    put(step.tokens, step.token_count);
    put(step.positions, step.token_count);
    put(step.sequences, step.token_count);
    put(step.selected, step.selected_count);
    put(step.page_tables, page_entry_count(step, page_table_count));
    put(step.output_rows, model_output_count);
    for (const PageCopy &copy : copies) {
        words.insert(words.end(), {copy.group, copy.from, copy.to});
    }
    return words;
}

UnpackedStep unpack_step(std::span<const uint32_t> words, size_t page_table_count) {
    const auto take = [&](size_t count) {
        return std::exchange(words, words.subspan(count)).data();
    };
    bp_step step{.struct_size = sizeof(bp_step),
                 .token_count = *take(1),
                 .sequence_count = *take(1),
                 .selected_count = *take(1),
                 .page_stride = *take(1)};
    step.tokens = reinterpret_cast<const int32_t *>(take(step.token_count));
    step.positions = take(step.token_count);
    step.sequences = take(step.token_count);
    step.selected = take(step.selected_count);
    step.page_tables = take(page_entry_count(step, page_table_count));
    step.output_rows = take(model_output_count);

    std::vector<PageCopy> copies;
    while (!words.empty()) {
        copies.push_back({*take(1), *take(1), *take(1)});
    }
    return {step, std::move(copies)};
}

} // namespace backplane::cluster
