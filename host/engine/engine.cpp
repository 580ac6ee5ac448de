#include "engine.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace backplane {

Engine::Engine(const Model &model, std::vector<Device> devices, const EngineOptions &options)
    : devices_(std::move(devices)),
      model_(build_model_graph(model, options.candidates, options.context)),
      pipeline_(place(model_, devices_, options), model_.sources, devices_, options.threads),
      sequences_(model_.page_groups, pipeline_.placement().page_counts, batch()) {}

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
        } else if (is_used && placement.cpu_expert_layers == 0) {
            shares.push_back(fmt::format("unsupported operations on {}", name));
        } else if (!is_used && !device.is_cpu() &&
                   (index != 0 || placement.streaming_parts.empty())) {
            shares.push_back(fmt::format("nothing on {}", name));
        }
    }
    if (placement.cpu_expert_layers != 0) {
        shares.push_back(fmt::format("experts of {} layers on {}", placement.cpu_expert_layers,
                                     devices_.back().id));
    }
    if (!placement.streaming_parts.empty()) {
        shares.push_back(fmt::format("batches of {} tokens or more stream through {}",
                                     placement.stream_from, devices_[0].id));
    }
    return fmt::format("{}; context {}", fmt::join(shares, "; "), context());
}

void Engine::check_prompt(std::span<const int32_t> tokens) const {
    if (tokens.empty()) {
        throw std::invalid_argument("the prompt is empty");
    }
    if (tokens.size() > context()) {
        throw std::invalid_argument(fmt::format(
            "the prompt has {} tokens, but the context holds {}; shorten it or raise -c",
            tokens.size(), context()));
    }
    for (const int32_t token : tokens) {
        if (static_cast<uint32_t>(token) >= vocabulary_size()) {
            throw std::invalid_argument(fmt::format("token {} has no embedding: the model has {}",
                                                    token, vocabulary_size()));
        }
    }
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
    std::vector<Prediction> predictions = wait_unchecked();
    std::ranges::for_each(predictions, &Prediction::check);
    return predictions;
}

std::vector<Prediction> Engine::wait_unchecked() {
    if (waited_ == submitted_) {
        throw std::logic_error("no step is in flight");
    }
    const Results &results = results_[waited_++ % 2];
    pipeline_.wait();

    const size_t logit_count = results.logits.empty() ? 0 : vocabulary_size();
    std::vector<Prediction> predictions;
    for (size_t row = 0; row < results.rows; ++row) {
        const auto top_k = std::span(results.top_k).subspan(row * top_k_width(), top_k_width());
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
    require_context(sequence, tokens.size());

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
    std::vector<Growth> growths;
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
        require_context(feed.sequence, feed.tokens.size());
        growths.push_back({feed.sequence, feed.tokens.size()});
        tokens += feed.tokens.size();
        predictions += feed.predictions;
    }
    if (tokens == 0 || tokens > batch() || feeds.size() > most_feeds() ||
        submitted_ - waited_ == 2 ||
        predictions > pipeline_.placement().graph.limits.max_selected) {
        throw std::logic_error("the step exceeds the engine's limits");
    }
    if (!sequences_.has_room(growths)) {
        throw std::length_error("the cache has too few free pages for the step");
    }
}

void Engine::require_context(uint32_t sequence, size_t token_count) const {
    if (const size_t total = length(sequence) + token_count; total > context()) {
        throw std::length_error(
            fmt::format("{} tokens do not fit the context of {}; raise -c", total, context()));
    }
}

bp_step Engine::append(std::span<const Feed> feeds) {
    StepArrays &arrays = arrays_;
    for (auto *array : {&arrays.positions, &arrays.sequences, &arrays.selected}) {
        array->clear();
    }
    arrays.tokens.clear();

    std::vector<PageCopy> copies;
    for (uint32_t index = 0; index < feeds.size(); ++index) {
        const Feed &feed = feeds[index];
        const uint32_t start = sequences_.length(feed.sequence);
        sequences_.grow({feed.sequence, feed.tokens.size()}, copies);
        for (uint32_t i = 0; i < feed.tokens.size(); ++i) {
            if (feed.tokens.size() - i <= feed.predictions) {
                arrays.selected.push_back(static_cast<uint32_t>(arrays.tokens.size()));
            }
            arrays.tokens.push_back(feed.tokens[i]);
            arrays.positions.push_back(start + i);
            arrays.sequences.push_back(index);
        }
    }
    for (const auto &[group, from, to] : copies) {
        pipeline_.copy_page(group, from, to);
    }

    const uint32_t page_stride = write_page_tables(feeds);
    for (const Feed &feed : feeds) {
        sequences_.slide_windows(feed.sequence);
    }
    return {.struct_size = sizeof(bp_step),
            .token_count = static_cast<uint32_t>(arrays.tokens.size()),
            .sequence_count = static_cast<uint32_t>(feeds.size()),
            .selected_count = static_cast<uint32_t>(arrays.selected.size()),
            .page_stride = page_stride,
            .tokens = arrays.tokens.data(),
            .positions = arrays.positions.data(),
            .sequences = arrays.sequences.data(),
            .selected = arrays.selected.data(),
            .page_tables = arrays.page_tables.data()};
}

// As [group][feed][page]. Returns the stride.
uint32_t Engine::write_page_tables(std::span<const Feed> feeds) {
    uint32_t stride = 0;
    for (const Feed &feed : feeds) {
        stride = std::max(stride, pages_for(length(feed.sequence)));
    }
    arrays_.page_tables.resize(sequences_.group_count() * feeds.size() * stride);
    uint32_t *row = arrays_.page_tables.data();
    for (size_t group = 0; group < sequences_.group_count(); ++group) {
        for (const Feed &feed : feeds) {
            std::ranges::copy(sequences_.pages(feed.sequence, group), row);
            row += stride;
        }
    }
    return stride;
}

} // namespace backplane
