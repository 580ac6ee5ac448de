#include "step_message.hpp"

#include <utility>

namespace backplane::cluster {
namespace {

size_t page_entry_count(const ModelGraph &model, const bp_step &step) {
    return model.page_groups.size() * step.sequence_count * step.page_stride;
}

} // namespace

std::vector<uint32_t> pack_step(const ModelGraph &model, const StepMessage &message) {
    const auto &[subgraph, step, copies] = message;
    std::vector<uint32_t> words = {subgraph, step.token_count, step.sequence_count,
                                   step.selected_count, step.page_stride};
    const auto put = [&](const auto *array, size_t count) {
        words.insert(words.end(), array, array + count);
    };
    put(step.tokens, step.token_count);
    put(step.positions, step.token_count);
    put(step.sequences, step.token_count);
    put(step.selected, step.selected_count);
    put(step.page_tables, page_entry_count(model, step));
    put(step.output_rows, model.graph.subgraphs[subgraph].outputs.size());
    for (const PageCopy &copy : copies) {
        words.insert(words.end(), {copy.group, copy.from, copy.to});
    }
    return words;
}

StepMessage unpack_step(const ModelGraph &model, std::span<const uint32_t> words) {
    const auto take = [&](size_t count) {
        return std::exchange(words, words.subspan(count)).data();
    };
    const uint32_t subgraph = *take(1);
    bp_step step{.struct_size = sizeof(bp_step),
                 .token_count = *take(1),
                 .sequence_count = *take(1),
                 .selected_count = *take(1),
                 .page_stride = *take(1)};
    step.tokens = reinterpret_cast<const int32_t *>(take(step.token_count));
    step.positions = take(step.token_count);
    step.sequences = take(step.token_count);
    step.selected = take(step.selected_count);
    step.page_tables = take(page_entry_count(model, step));
    step.output_rows = take(model.graph.subgraphs[subgraph].outputs.size());

    std::vector<PageCopy> copies;
    while (!words.empty()) {
        copies.push_back({*take(1), *take(1), *take(1)});
    }
    return {subgraph, step, std::move(copies)};
}

} // namespace backplane::cluster
