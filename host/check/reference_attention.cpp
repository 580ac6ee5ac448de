#include "reference_attention.hpp"

#include <algorithm>
#include <cmath>

namespace backplane::check {
namespace {

using Visible = std::vector<const CacheSlot *>;

struct Softmax {
    double scale;
    double limit = 0; // of the soft cap
    Row sink;         // may be empty
};

// One query head, over the cache head that starts at `offset` in each slot.
void attend(Row query, const Visible &visible, size_t offset, const Softmax &softmax,
            std::span<double> y) {
    std::vector<double> scores;
    for (const CacheSlot *slot : visible) {
        const double score =
            softmax.scale * dot(query, Row(slot->keys).subspan(offset, query.size()));
        scores.push_back(softmax.limit == 0 ? score : soft_cap(score, softmax.limit));
    }
    scores.insert(scores.end(), softmax.sink.begin(), softmax.sink.end());

    const double normaliser = log_sum_exp(scores);
    for (size_t j = 0; j < visible.size(); ++j) {
        const double share = std::exp(scores[j] - normaliser);
        for (size_t i = 0; i < y.size(); ++i) {
            y[i] += share * visible[j]->values[offset + i];
        }
    }
}

// All the query heads of a token. Here `softmax.sink` has an element for each, or none.
void attend_with_heads(Row queries, size_t size, const Visible &visible, const Softmax &softmax,
                       std::span<double> y) {
    const size_t group_size = queries.size() / visible.at(0)->keys.size();
    for (size_t h = 0; h < queries.size() / size; ++h) {
        const Row sink = softmax.sink.empty() ? Row() : softmax.sink.subspan(h, 1);
        attend(queries.subspan(h * size, size), visible, h / group_size * size,
               {softmax.scale, softmax.limit, sink}, y.subspan(h * size, size));
    }
}

std::vector<double> joined(Row a, Row b = {}) {
    std::vector<double> both(a.begin(), a.end());
    both.insert(both.end(), b.begin(), b.end());
    return both;
}

Visible visible_to(const AttentionContext &context, size_t token) {
    const bp_node &node = context.node;
    const uint32_t window = node.parameters.attention.window;
    const uint32_t size = node.parameters.attention.block_size;
    const uint32_t position = context.step.positions[token];
    const auto is_chosen = [&](uint32_t block) {
        return block == (position + 1) / size ||
               std::ranges::count(context.input(3).row(token), block) != 0;
    };
    const double ahead = node.flags & BP_ATTENTION_AHEAD ? context.input(3).row(token)[0] : 0;
    Visible visible;
    for (uint32_t j = 0; j <= position + static_cast<uint32_t>(ahead); ++j) {
        if (node.flags & BP_ATTENTION_BY_BLOCKS ? is_chosen(j / size)
                                                : window == 0 || position < uint64_t{j} + window) {
            visible.push_back(&context.slot(token, j));
        }
    }
    return visible;
}

// Rounding may let a block pass one that scores a little more. Equal keys still score the same, so
// it never passes an earlier block of the very same score, unless that is the floor of 0.
bool is_fair_choice(std::span<const float> chosen, Row scores) {
    std::vector<bool> is_taken(scores.size());
    float previous = -1;
    for (const float block : chosen) {
        if (!(block > previous && block < static_cast<float>(scores.size()) &&
              block == std::floor(block))) {
            return false;
        }
        is_taken[static_cast<size_t>(block)] = true;
        previous = block;
    }
    const double slack = BP_TOLERANCE_ATTENTION * *std::ranges::max_element(scores);
    for (const float number : chosen) {
        const auto block = static_cast<size_t>(number);
        for (size_t other = 0; other < scores.size(); ++other) {
            const double lead = scores[other] - scores[block];
            if (!is_taken[other] &&
                (lead > slack || (lead == 0 && other < block && scores[block] > 0))) {
                return false;
            }
        }
    }
    return true;
}

} // namespace

size_t sequence_end(const bp_step &step, size_t token) {
    return std::upper_bound(step.sequences, step.sequences + step.token_count,
                            step.sequences[token]) -
           step.sequences;
}

Matrix attention(const AttentionContext &context, const bp_cache_info &cache, Row sinks) {
    const bp_step &step = context.step;
    for (size_t t = 0; t < step.token_count && context.node.inputs[1] != BP_NONE; ++t) {
        context.slot(t, step.positions[t]) = {joined(context.input(1).row(t)),
                                              joined(context.input(2).row(t))};
    }
    const auto &parameters = context.node.parameters.attention;
    const Matrix &queries = context.input(0);
    Matrix y(queries.rows, queries.width);
    for (size_t t = 0; t < y.rows; ++t) {
        attend_with_heads(queries.row(t), cache.head_size, visible_to(context, t),
                          {parameters.scale, parameters.soft_cap, sinks}, y.row(t));
    }
    return y;
}

Matrix encoder_attention(const AttentionContext &context) {
    const bp_step &step = context.step;
    const auto [scale, size, window] = context.node.parameters.encoder;
    std::vector<CacheSlot> slots;
    for (size_t t = 0; t < step.token_count; ++t) {
        slots.push_back({joined(context.input(1).row(t)), joined(context.input(2).row(t))});
    }
    const Matrix &queries = context.input(0);
    Matrix y(queries.rows, queries.width);
    for (size_t t = 0; t < y.rows; ++t) {
        Visible visible;
        for (size_t j = 0; j < y.rows; ++j) {
            const size_t distance = std::max(t, j) - std::min(t, j);
            if (step.sequences[j] == step.sequences[t] && (window == 0 || distance < window)) {
                visible.push_back(&slots[j]);
            }
        }
        attend_with_heads(queries.row(t), size, visible, {scale}, y.row(t));
    }
    return y;
}

Matrix latent_attention(const AttentionContext &context) {
    const bp_step &step = context.step;
    const Matrix &latents = context.input(1);
    const Matrix &keys = context.input(3);
    for (size_t t = 0; t < step.token_count; ++t) {
        context.slot(t, step.positions[t]) = {joined(latents.row(t), keys.row(t)),
                                              joined(latents.row(t))};
    }
    const Matrix &queries = context.input(0);
    Matrix y(queries.rows, queries.width);
    for (size_t t = 0; t < y.rows; ++t) {
        const Visible visible = visible_to(context, t);
        for (size_t h = 0; h < y.width / latents.width; ++h) {
            attend(joined(queries.row(t).subspan(h * latents.width, latents.width),
                          context.input(2).row(t).subspan(h * keys.width, keys.width)),
                   visible, 0, {context.node.parameters.attention.scale},
                   y.row(t).subspan(h * latents.width, latents.width));
        }
    }
    return y;
}

BlockScores score_blocks(const AttentionContext &context) {
    const bp_step &step = context.step;
    for (size_t t = 0; t < step.token_count; ++t) {
        context.slot(t, step.positions[t]).keys = joined(context.input(1).row(t));
    }
    const uint32_t size = context.node.parameters.blocks.size;
    BlockScores scores(step.token_count);
    for (size_t t = 0; t < step.token_count; ++t) {
        const Row queries = context.input(0).row(t);
        for (uint32_t last = size - 1; last <= step.positions[t]; last += size) {
            const Row key = context.slot(t, last).keys;
            double &score = scores[t].emplace_back();
            for (size_t first = 0; first < queries.size(); first += context.input(1).width) {
                score += std::max(0.0, dot(key, queries.subspan(first, key.size())));
            }
        }
    }
    return scores;
}

Matrix choose_blocks(const BlockScores &scores, size_t count) {
    Matrix y(scores.size(), count);
    std::ranges::fill(y.elements, -1);
    for (size_t t = 0; t < y.rows; ++t) {
        std::vector<uint32_t> best = best_indices(scores[t], std::min(count, scores[t].size()));
        std::ranges::sort(best);
        std::ranges::copy(best, y.row(t).begin());
    }
    return y;
}

void adopt_near_ties(std::span<const float> actual, const BlockScores &scores, Matrix &exact) {
    for (size_t t = 0; t < actual.size() / exact.width; ++t) {
        const std::span chosen = actual.subspan(t * exact.width, exact.width);
        if (!std::ranges::equal(chosen, exact.row(t)) && is_fair_choice(chosen, scores[t])) {
            std::ranges::copy(chosen, exact.row(t).begin());
        }
    }
}

} // namespace backplane::check
