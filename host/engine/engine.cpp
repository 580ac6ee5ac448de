#include "engine.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

namespace backplane {

Engine::Engine(const Model &model, std::vector<Device> devices, const EngineOptions &options)
    : devices_(std::move(devices)), model_(build_model_graph(model, options.candidates)),
      pipeline_(place(model_, devices_, options), model_.sources, devices_, options.threads),
      sequences_(options.sequences, context()) {}

std::vector<std::string> Engine::device_ids() const {
    std::vector<std::string> ids;
    for (uint32_t index = 0; index < devices_.size(); ++index) {
        if (std::ranges::count(pipeline_.placement().parts, index, &Part::device) != 0 ||
            (index == 0 && pipeline_.has_streamed())) {
            ids.push_back(devices_[index].id);
        }
    }
    return ids;
}

std::string Engine::summary() const {
    const Placement &placement = pipeline_.placement();
    std::vector<std::string> shares;
    for (uint32_t index = 0; index < devices_.size(); ++index) {
        const Device &device = devices_[index];
        const bool is_used = std::ranges::count(placement.parts, index, &Part::device) != 0;
        const uint32_t layers = placement.layer_counts[index];
        const std::string name =
            fmt::format("{} ({}, {})", device.id, device.plugin_name, device.info.description);
        if (is_used && layers > 0) {
            shares.push_back(
                fmt::format("{} of {} layers on {}", layers, model_.layer_count + 1, name));
        } else if (is_used) {
            shares.push_back(fmt::format("unsupported operations on {}", name));
        } else if (!device.is_cpu() && (index != 0 || placement.streaming_parts.empty())) {
            shares.push_back(fmt::format("nothing on {}", name));
        }
    }
    if (!placement.streaming_parts.empty()) {
        shares.push_back(fmt::format("batches of {} tokens or more stream through {}",
                                     placement.stream_from, devices_[0].id));
    }
    return fmt::format("{}; context {}", fmt::join(shares, "; "), context());
}

void Engine::truncate(uint32_t sequence, uint32_t length) {
    sequences_.resize(sequence, std::min(length, sequences_.length(sequence)));
}

void Engine::submit(std::span<const Feed> feeds, Logits logits) {
    check(feeds);
    bp_step step = append(feeds);

    Results &results = results_[submitted_ % 2];
    results.rows = step.selected_count;
    const uint32_t output_rows[] = {logits == Logits::all ? results.rows : 0, results.rows};
    results.logits.resize(size_t{output_rows[0]} * vocabulary_size());
    results.top_k.resize(size_t{output_rows[1]} * top_k_width());
    float *const outputs[] = {results.logits.data(), results.top_k.data()};
    step.output_rows = output_rows;
    step.outputs = outputs;

    pipeline_.submit(step);
    ++submitted_;
}

std::vector<Prediction> Engine::wait() {
    if (waited_ == submitted_) {
        throw std::logic_error("no step is in flight");
    }
    const Results &results = results_[waited_++ % 2];
    pipeline_.wait();

    const size_t logit_count = results.logits.empty() ? 0 : vocabulary_size();
    std::vector<Prediction> predictions;
    for (size_t row = 0; row < results.rows; ++row) {
        const auto top_k = std::span(results.top_k).subspan(row * top_k_width(), top_k_width());
        if (!std::isfinite(top_k.back())) {
            throw std::runtime_error(
                "the model's output is not a number; its weights may be damaged");
        }
        predictions.emplace_back(top_k,
                                 std::span(results.logits).subspan(row * logit_count, logit_count));
    }
    return predictions;
}

bool Engine::can_run_ahead() const {
    const std::vector<Part> &parts = pipeline_.placement().parts;
    return parts.size() == 1 && !devices_[parts[0].device].is_cpu();
}

Prediction Engine::prefill(uint32_t sequence, std::span<const int32_t> tokens, Logits logits) {
    sequences_.require_room(sequence, tokens.size());

    // Each batch is queued before the one ahead of it is waited for.
    for (bool first = true;; first = false) {
        const bool last = tokens.size() <= batch();
        const Feed feed{sequence, last ? tokens : tokens.first(batch()), last ? 1U : 0U};
        submit({&feed, 1}, logits);
        if (!first) {
            wait();
        }
        if (last) {
            return wait().front();
        }
        tokens = tokens.subspan(batch());
    }
}

// Plugins trust a step, so nothing out of range may reach them.
void Engine::check(std::span<const Feed> feeds) const {
    const auto vocabulary = static_cast<int32_t>(vocabulary_size());
    const auto choices =
        static_cast<int32_t>(can_run_ahead() ? results_[(submitted_ + 1) % 2].rows : 0);
    size_t tokens = 0;
    size_t predictions = 0;
    for (const Feed &feed : feeds) {
        for (const int32_t token : feed.tokens) {
            if (token >= vocabulary || token < -choices) {
                throw std::out_of_range(
                    fmt::format("token {} has no embedding: the model has {}", token, vocabulary));
            }
        }
        if (feed.tokens.empty() || feed.predictions > feed.tokens.size() ||
            std::ranges::count(feeds, feed.sequence, &Feed::sequence) > 1) {
            throw std::logic_error(
                "a feed needs its own sequence, and a token for each prediction");
        }
        sequences_.require_room(feed.sequence, feed.tokens.size());
        tokens += feed.tokens.size();
        predictions += feed.predictions;
    }
    if (tokens == 0 || tokens > batch() || submitted_ - waited_ == 2 ||
        predictions > pipeline_.placement().graph.limits.max_selected) {
        throw std::logic_error("the step exceeds the engine's limits");
    }
}

bp_step Engine::append(std::span<const Feed> feeds) {
    StepArrays &arrays = arrays_;
    for (auto *array : {&arrays.positions, &arrays.sequences, &arrays.selected}) {
        array->clear();
    }
    arrays.tokens.clear();

    size_t page_stride = 0;
    for (uint32_t index = 0; index < feeds.size(); ++index) {
        const Feed &feed = feeds[index];
        const uint32_t start = sequences_.length(feed.sequence);
        sequences_.resize(feed.sequence, start + feed.tokens.size());
        page_stride = std::max(page_stride, sequences_.pages(feed.sequence).size());
        for (uint32_t i = 0; i < feed.tokens.size(); ++i) {
            if (feed.tokens.size() - i <= feed.predictions) {
                arrays.selected.push_back(static_cast<uint32_t>(arrays.tokens.size()));
            }
            arrays.tokens.push_back(feed.tokens[i]);
            arrays.positions.push_back(start + i);
            arrays.sequences.push_back(index);
        }
    }

    arrays.page_table.resize(feeds.size() * page_stride);
    for (size_t index = 0; index < feeds.size(); ++index) {
        std::ranges::copy(sequences_.pages(feeds[index].sequence),
                          &arrays.page_table[index * page_stride]);
    }
    return {.struct_size = sizeof(bp_step),
            .token_count = static_cast<uint32_t>(arrays.tokens.size()),
            .sequence_count = static_cast<uint32_t>(feeds.size()),
            .selected_count = static_cast<uint32_t>(arrays.selected.size()),
            .page_stride = static_cast<uint32_t>(page_stride),
            .tokens = arrays.tokens.data(),
            .positions = arrays.positions.data(),
            .sequences = arrays.sequences.data(),
            .selected = arrays.selected.data(),
            .page_tables = arrays.page_table.data()};
}

} // namespace backplane
