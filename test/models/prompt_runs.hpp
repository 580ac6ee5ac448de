// Ways to take one prompt through an engine, all of which must predict the same.
#pragma once

#include <algorithm>
#include <functional>

#include "engine.hpp"

namespace backplane::test {

struct PromptRuns {
    // Gets a sequence's prediction after positions[row].
    using Judge = std::function<void(const Prediction &prediction, uint32_t sequence, size_t row)>;

    // Tokens a step, of each sequence that `together` runs.
    static constexpr uint32_t paces[] = {100, 3, 33};
    static constexpr uint32_t sequence_count = std::size(paces);
    static constexpr uint32_t shared_batch = paces[0] + paces[1] + paces[2];

    // In chunks of the engine's batch.
    void alone(Engine &engine, const Judge &judge) const {
        for (size_t row = 0; row < positions.size(); ++row) {
            const auto more = std::span(prompt).first(positions[row] + 1).subspan(engine.length(0));
            judge(engine.prefill(0, more, Logits::all), 0, row);
        }
    }

    // As several sequences that share steps.
    void together(Engine &engine, const Judge &judge) const {
        std::vector<size_t> rows(sequence_count);
        while (std::ranges::min(rows) < positions.size()) {
            std::vector<Feed> feeds;
            for (uint32_t sequence = 0; sequence < sequence_count; ++sequence) {
                if (rows[sequence] < positions.size()) {
                    const uint32_t done = engine.length(sequence);
                    const uint32_t left = positions[rows[sequence]] + 1 - done;
                    const uint32_t count = std::min(left, paces[sequence]);
                    feeds.push_back({sequence, std::span(prompt).subspan(done, count),
                                     count == left ? 1U : 0U});
                }
            }
            engine.submit(feeds, Logits::all);
            std::erase_if(feeds, [](const Feed &feed) { return feed.predictions == 0; });
            const std::vector<Prediction> predictions = engine.wait();
            for (size_t i = 0; i < feeds.size(); ++i) {
                judge(predictions.at(i), feeds[i].sequence, rows[feeds[i].sequence]++);
            }
        }
    }

    std::vector<int32_t> prompt;
    std::vector<uint32_t> positions;
};

} // namespace backplane::test
