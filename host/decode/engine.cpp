#include "engine.hpp"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "drafter.hpp"
#include "loading.hpp"

namespace backplane {
namespace {

// Returns the length of the longest step with a draft. A device's property `invariant_tokens`
// promises that a step of so many tokens of one sequence gives the same bits as one token after the
// other.
uint32_t max_verified_tokens(Speculation speculation, const std::vector<Device> &devices) {
    unsigned long tokens = speculation == Speculation::off ? 1 : 1 + max_draft_tokens;
    for (const Device &device : devices) {
        if (speculation == Speculation::exact) {
            const std::string promise = property_of(device, "invariant_tokens");
            tokens = std::clamp(std::strtoul(promise.c_str(), nullptr, 10), 1UL, tokens);
        }
    }
    return static_cast<uint32_t>(tokens);
}

} // namespace

Engine::Engine(const Model &model, const std::vector<Device> &devices, const EngineOptions &options)
    : Engine(build_model_graph(model, options.candidates, options.context),
             [&](const ModelGraph &graph) {
                 EngineOptions widened = options;
                 widened.predictions = std::max(options.predictions,
                                                max_verified_tokens(options.speculation, devices));
                 return place_and_load(graph, devices, widened);
             }) {
    if (!sequences_.has_state()) { // a state could not take a wrong draft back
        max_draft_length_ = std::min(max_verified_tokens(options.speculation, devices),
                                     capacity_.limits.max_selected) -
                            1;
    }
}

Engine::Engine(const ModelGraph &model, const ExecutorMaker &make_executor)
    : vocabulary_size_(model.vocabulary_size()),
      top_k_width_(model.graph.values[model.graph.output(top_k_port)].width),
      short_context_(model.short_context), subgraphs_(model.graph.subgraphs),
      executor_(make_executor(model)), capacity_(executor_->capacity()),
      sequences_(model.page_groups, capacity_.page_counts, batch()) {
    results_.resize(std::max(2U, capacity_.stages));
}

std::string Engine::summary() const {
    return fmt::format("{}; context {}", executor_->summary(), context());
}

void Engine::check_prompt(const Prompt &prompt) const {
    size_t length = 0;
    for (const Span &span : prompt.spans) {
        length += span.tokens.size();
        check_tokens(span.tokens, 0);
    }
    if (length == 0) {
        throw std::invalid_argument("the prompt is empty");
    }
    if (length > context()) {
        throw std::invalid_argument(fmt::format(
            "the prompt has {} tokens, but the context holds {}; shorten it or raise -c", length,
            context()));
    }
}

// Besides the vocabulary, a token may name one of `choices` rows of the previous step.
void Engine::check_tokens(std::span<const int32_t> tokens, uint32_t choices) const {
    for (const int64_t token : tokens) {
        if (token >= vocabulary_size() || -token > choices) {
            throw std::invalid_argument(fmt::format("token {} has no embedding: the model has {}",
                                                    token, vocabulary_size()));
        }
    }
}

void Engine::submit(std::span<const Feed> feeds, Logits logits, uint32_t subgraph) {
    check(feeds, subgraph);
    bp_step step = append(feeds);
    Results &results = results_[submitted_ % results_.size()];
    results.subgraph = subgraph;
    results.rows = step.selected_count;

    const Subgraph &ports = subgraphs_[subgraph];
    arrays_.output_rows.assign(ports.outputs.size(), 0);
    arrays_.outputs.assign(ports.outputs.size(), nullptr);
    const auto ask_for = [&](const char *port, uint32_t rows, size_t width,
                             std::vector<float> &matrix) {
        matrix.resize(rows * width);
        const size_t index = ports.output_index(port);
        arrays_.output_rows[index] = rows;
        arrays_.outputs[index] = matrix.data();
    };
    ask_for(logits_port, logits == Logits::all ? results.rows : 0, vocabulary_size(),
            results.logits);
    ask_for(top_k_port, results.rows, top_k_width_, results.top_k);
    step.output_rows = arrays_.output_rows.data();
    step.outputs = arrays_.outputs.data();

    executor_->submit(subgraph, step);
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
    const Results &results = results_[waited_++ % results_.size()];
    executor_->wait();

    const size_t logit_count = results.logits.empty() ? 0 : vocabulary_size();
    std::vector<Prediction> predictions;
    for (size_t row = 0; row < results.rows; ++row) {
        const auto top_k = std::span(results.top_k).subspan(row * top_k_width_, top_k_width_);
        predictions.emplace_back(top_k,
                                 std::span(results.logits).subspan(row * logit_count, logit_count));
    }
    return predictions;
}

Prediction Engine::prefill(uint32_t sequence, std::span<const int32_t> tokens, Logits logits,
                           uint32_t subgraph) {
    require_context(sequence, tokens.size());

    // As many batches are kept in flight as may be.
    for (; tokens.size() > batch(); tokens = tokens.subspan(batch())) {
        const Feed feed{sequence, tokens.first(batch()), 0};
        submit({&feed, 1}, logits, subgraph);
        if (submitted_ - waited_ == results_.size()) {
            wait();
        }
    }
    const Feed last{sequence, tokens};
    submit({&last, 1}, logits, subgraph);
    while (submitted_ - waited_ > 1) {
        wait();
    }
    return wait().front();
}

// Plugins trust a step, so nothing out of range may reach them.
void Engine::check(std::span<const Feed> feeds, uint32_t subgraph) const {
    const Results &previous = results_[(submitted_ - 1) % results_.size()];
    size_t tokens = 0;
    size_t predictions = 0;
    std::vector<Growth> growths;
    for (const Feed &feed : feeds) {
        check_tokens(feed.tokens,
                     can_run_ahead() && previous.subgraph == subgraph ? previous.rows : 0);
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
    if (subgraph >= subgraph_count() || tokens == 0 || tokens > batch() ||
        feeds.size() > max_sequences() || submitted_ - waited_ == results_.size() ||
        predictions > capacity_.limits.max_selected) {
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
        executor_->copy_page(group, from, to);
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

// Writes the tables as [group][feed][page], and returns their stride.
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
