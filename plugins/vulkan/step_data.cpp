#include "step_data.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <span>

#include "backplane/helpers.h"

namespace backplane::vulkan {
namespace {

constexpr size_t kRunWords = StepData::kRunBytes / sizeof(uint32_t);

} // namespace

StepData::StepData(const bp_step &step, uint32_t page_table_count, const Frequencies &frequencies) {
    const auto end = [&] { return words.size() * sizeof(uint32_t); };
    const auto append = [&](const auto *array, size_t count) {
        const size_t offset = end();
        words.insert(words.end(), array, array + count);
        return offset;
    };

    // Returns the longest.
    const auto append_runs = [&](uint32_t most_tokens) {
        uint32_t longest = 0;
        for (uint32_t first = 0, count = 0; first < step.token_count; first += count) {
            const uint32_t most = std::min(most_tokens, step.token_count - first);
            for (count = 1;
                 count < most && step.sequences[first + count] == step.sequences[first];) {
                ++count;
            }
            words.insert(words.end(), {first, count, step.positions[first],
                                       step.sequences[first] * step.page_stride});
            longest = std::max(longest, count);
        }
        return longest;
    };

    longest_run = append_runs(kMostQueries);
    run_count = static_cast<uint32_t>(words.size() / kRunWords);
    sequences = end();
    longest_sequence = append_runs(step.token_count);
    longest_context = *std::max_element(step.positions, step.positions + step.token_count) + 1;

    for (const auto &[weight, table] : frequencies) { // next, so that the pairs are aligned
        angles[weight] = end();
        for (uint32_t token = 0; token < step.token_count; ++token) {
            for (const float frequency : table) {
                const float angle = static_cast<float>(step.positions[token]) * frequency;
                words.push_back(std::bit_cast<uint32_t>(std::cos(angle)));
                words.push_back(std::bit_cast<uint32_t>(std::sin(angle)));
            }
        }
    }

    tokens = append(step.tokens, step.token_count);
    positions = append(step.positions, step.token_count);
    selected = append(step.selected, step.selected_count);
    for (const uint32_t token : std::span(step.selected, step.selected_count)) {
        const uint32_t *own =
            &words[sequences / sizeof(uint32_t) + kRunWords * step.sequences[token]];
        words.push_back(own[0] + own[1] - token);
    }
    page_tables =
        append(step.page_tables, size_t{page_table_count} * step.sequence_count * step.page_stride);
}

size_t StepData::most_bytes(const bp_graph &graph) {
    size_t token_words = 2 + 2 * kRunWords; // its id and position; at worst a run and a sequence
    std::set<uint32_t> tables;
    for (uint32_t i = 0; i < graph.nodes.count; ++i) {
        const bp_node &node = *bp_graph_node(&graph, i);
        if (node.op == BP_OP_ROPE && tables.insert(node.weights[0]).second) {
            token_words += 2 * size_t{bp_graph_weight(&graph, node.weights[0])->columns};
        }
    }
    return sizeof(uint32_t) *
           (token_words * graph.max_tokens + size_t{2} * graph.max_selected +
            size_t{graph.page_table_count} * graph.max_sequences * graph.max_pages);
}

} // namespace backplane::vulkan
