#include "engine.hpp"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "drafter.hpp"
#include "loading.hpp"

namespace backplane {
namespace {

// Returns the length of the longest step with drafts. A device's `invariant_tokens`
// promises that a step of so many tokens of one sequence gives the same bits as one token after the
// other.
uint32_t max_verified_tokens(Speculation speculation, const std::vector<Device> &devices) {
    uint32_t tokens =
        speculation == Speculation::off ? 1 : (1 + max_draft_tokens) * max_drafted_answers;
    for (const Device &device : devices) {
        if (speculation == Speculation::exact) {
            tokens = std::clamp(device.info.invariant_tokens, 1U, tokens);
        }
    }
    return tokens;
}

// A step must have room for a whole tile. Every default batch has room for one of 512 tokens.
uint32_t batch_with_whole_tiles(uint32_t asked, uint32_t tile_tokens) {
    return asked == 0 && tile_tokens <= 512 ? 0 : std::max(asked == 0 ? 2048 : asked, tile_tokens);
}

// Pages and devices may be left in any state once a step is under way, so a lack of memory must not
// look like the one that changes nothing.
template <class Work>
void past_return(Work work) {
    try {
        work();
    } catch (const std::bad_alloc &) {
        throw std::runtime_error("the host ran out of memory in the middle of a step");
    }
}

} // namespace

Engine::Engine(const Model &model, const std::vector<Device> &devices, EngineOptions options)
    : Engine(build_model_graph(model, options.candidates, options.context),
             [&](const ModelGraph &graph) {
                 if (model.tower && !options.sessions) { // so that it starts no threads of its own
                     options.sessions = std::make_shared<SharedSessions>();
                 }
                 EngineOptions widened = options;
                 widened.batch = batch_with_whole_tiles(options.batch, graph.whole_tile_tokens);
                 widened.predictions =
                     std::max(options.predictions,
                              std::min(max_verified_tokens(options.speculation, {devices.back()}),
                                       1 + max_draft_tokens));
                 return place_and_load(graph, devices, widened);
             }) {
    if (!sequences_.has_state()) {          // a state could not take a wrong draft back
        std::vector<Device> used = devices; // one that got no nodes rules out no draft
        std::erase_if(used, [ids = executor_->device_ids()](const Device &device) {
            return std::ranges::count(ids, device.id) == 0;
        });
        max_verified_tokens_ =
            std::min(max_verified_tokens(options.speculation, used), max_predictions());
    }
    looks_up_prompts_ = options.looks_up_prompts;
    if (model.tower) {
        tower_ = std::make_unique<TowerRunner>(model, devices, std::move(options));
    }
}

Engine::Engine(const ModelGraph &model, const ExecutorMaker &make_executor)
    : vocabulary_size_(model.vocabulary_size()),
      top_k_width_(model.graph.values[model.graph.output(top_k_port)].width),
      sample_width_(model.graph.values[model.graph.output(sample_port)].width),
      short_context_(model.short_context), subgraphs_(model.graph.subgraphs),
      executor_(make_executor(model)), capacity_(executor_->capacity()),
      sequences_(model.page_groups, capacity_.page_counts, batch()), inputs_(model) {
    needs_whole_tiles_ = model.whole_tile_tokens != 0;
    results_.resize(std::max(2U, capacity_.stages));
    arrays_.tokens.reserve(batch());
    for (auto *array : {&arrays_.positions, &arrays_.sequences, &arrays_.selected}) {
        array->reserve(batch());
    }
    arrays_.copies.reserve(max_sequences() * sequences_.group_count());
    arrays_.greedy.assign(max_predictions(), greedy_sampling);
}

uint32_t Engine::max_draft_length(size_t answers) const {
    const auto each = static_cast<uint32_t>(max_verified_tokens_ / answers);
    return answers > max_drafted_answers ? 0 : std::clamp(each, 1U, 1 + max_draft_tokens) - 1;
}

std::string Engine::summary() const {
    return fmt::format("{}; context {}", executor_->summary(), context());
}

void Engine::check_prompt(const Prompt &prompt) const {
    size_t length = 0;
    for (const Span &span : prompt.spans) {
        length += span.tokens.size();
        check_tokens(span.tokens, 0);
        if (span.tile && !tower_) {
            throw std::invalid_argument("the prompt has an image, and the model has no tower");
        }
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

std::vector<StepRun> Engine::runs_of(std::span<const Feed> feeds) const {
    static const Conditions plain;
    std::vector<StepRun> runs;
    runs.reserve(feeds.size());
    for (const Feed &feed : feeds) {
        runs.push_back({feed.sequence, length(feed.sequence), feed.tokens,
                        feed.conditions ? *feed.conditions : plain});
    }
    return runs;
}

// Returns the number in the graph of that subgraph's variant for these runs.
uint32_t Engine::variant_subgraph(std::span<const StepRun> runs, uint32_t subgraph) const {
    if (subgraph >= subgraph_count()) {
        throw std::logic_error("the step exceeds the engine's limits");
    }
    return inputs_.variant_for(runs) * subgraph_count() + subgraph;
}

bool Engine::can_follow(std::span<const Feed> feeds, uint32_t subgraph) const {
    return variant_subgraph(runs_of(feeds), subgraph) ==
           results_[(submitted_ - 1) % results_.size()].subgraph;
}

void Engine::start(std::span<const Feed> feeds, uint32_t subgraph) {
    const std::vector<StepRun> runs = runs_of(feeds);
    const uint32_t variant = variant_subgraph(runs, subgraph);
    check(feeds, variant);
    reserve(feeds, variant, results_[submitted_ % results_.size()]);
    past_return([&] {
        bp_step step = append(feeds);
        step.inputs = inputs_.fill(subgraphs_[variant], runs, sequences_, arrays_.copies);
        executor_->submit(variant, step);
    });
    ++submitted_;
    awaits_sampling_ = samples();
}

void Engine::sample(std::span<const bp_sampling> rows) {
    if (!samples()) {
        return;
    }
    if (!awaits_sampling_ || rows.size() != results_[(submitted_ - 1) % results_.size()].rows) {
        throw std::logic_error("a step needs one sampling for each prediction");
    }
    awaits_sampling_ = false;
    past_return([&] { executor_->sample(rows); });
}

void Engine::sample_greedily() {
    sample(std::span(arrays_.greedy).first(results_[(submitted_ - 1) % results_.size()].rows));
}

void Engine::submit(std::span<const Feed> feeds, Logits logits, uint32_t subgraph) {
    std::vector<Feed> asking(feeds.begin(), feeds.end());
    for (Feed &feed : asking) {
        feed.logits = logits;
    }
    start(asking, subgraph);
    sample_greedily();
}

std::vector<Prediction> Engine::wait() {
    std::vector<Prediction> predictions = wait_unchecked();
    std::ranges::for_each(predictions, &Prediction::check);
    return predictions;
}

std::vector<Prediction> Engine::wait_unchecked() {
    if (submitted_ - waited_ <= (awaits_sampling_ ? 1U : 0U)) {
        throw std::logic_error("no step is in flight");
    }
    const Results &results = results_[waited_ % results_.size()];
    std::vector<Prediction> predictions;
    predictions.reserve(results.rows);
    for (size_t row = 0; row < results.rows; ++row) {
        predictions.emplace_back(results.top_k.row(row), results.logits.row(row),
                                 results.sample.row(row));
    }
    ++waited_;
    past_return([&] { executor_->wait(); });
    return predictions;
}

std::span<const float> Engine::Output::row(size_t index) const {
    return index < rows ? std::span(numbers).subspan(index * width, width)
                        : std::span<const float>();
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
    bool is_malformed = false;
    std::vector<Growth> growths;
    growths.reserve(feeds.size());
    for (const Feed &feed : feeds) {
        check_tokens(feed.tokens,
                     can_run_ahead() && previous.subgraph == subgraph ? previous.rows : 0);
        is_malformed |= feed.tokens.empty() || feed.predictions > feed.tokens.size();
        require_context(feed.sequence, feed.tokens.size());
        growths.push_back({feed.sequence, feed.tokens.size()});
        tokens += feed.tokens.size();
        predictions += feed.predictions;
    }
    std::ranges::sort(growths, {}, &Growth::sequence);
    if (is_malformed ||
        std::ranges::adjacent_find(growths, {}, &Growth::sequence) != growths.end()) {
        throw std::logic_error("a feed needs its own sequence, and a token for each prediction");
    }
    if (awaits_sampling_ || tokens == 0 || tokens > batch() || feeds.size() > max_sequences() ||
        submitted_ - waited_ == results_.size() || predictions > max_predictions()) {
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

// Allocates all that the step needs of the host's memory.
void Engine::reserve(std::span<const Feed> feeds, uint32_t subgraph, Results &results) {
    uint32_t rows = 0;
    uint32_t ranked_rows = 0;
    uint32_t logit_rows = 0;
    size_t tokens = 0;
    arrays_.page_stride = 0;
    for (const Feed &feed : feeds) {
        rows += feed.predictions;
        tokens += feed.tokens.size();
        if (feed.predictions != 0) {
            ranked_rows = feed.logits >= Logits::ranked || !samples() ? rows : ranked_rows;
            logit_rows = feed.logits == Logits::all ? rows : logit_rows;
        }
        sequences_.reserve({feed.sequence, feed.tokens.size()});
        const auto end = static_cast<uint32_t>(length(feed.sequence) + feed.tokens.size());
        arrays_.page_stride = std::max(arrays_.page_stride, pages_for(end));
    }
    arrays_.page_tables.resize(sequences_.group_count() * feeds.size() * arrays_.page_stride);

    const Subgraph &ports = subgraphs_[subgraph];
    inputs_.reserve(ports, tokens, sequences_);
    arrays_.output_rows.assign(ports.outputs.size(), 0);
    arrays_.outputs.assign(ports.outputs.size(), nullptr);
    const auto ask_for = [&](const char *port, uint32_t count, size_t width, Output &output) {
        output.numbers.resize(std::max(output.numbers.size(), count * width));
        output.rows = count;
        output.width = width;
        const size_t index = ports.output_index(port);
        arrays_.output_rows[index] = count;
        arrays_.outputs[index] = output.numbers.data();
    };
    ask_for(logits_port, logit_rows, vocabulary_size_, results.logits);
    ask_for(top_k_port, ranked_rows, top_k_width_, results.top_k);
    ask_for(sample_port, samples() ? rows : 0, sample_width_, results.sample);
    results.subgraph = subgraph;
    results.rows = rows;
}

bp_step Engine::append(std::span<const Feed> feeds) {
    StepArrays &arrays = arrays_;
    for (auto *array : {&arrays.positions, &arrays.sequences, &arrays.selected}) {
        array->clear();
    }
    arrays.tokens.clear();
    arrays.copies.clear();

    for (uint32_t index = 0; index < feeds.size(); ++index) {
        const Feed &feed = feeds[index];
        const uint32_t start = sequences_.length(feed.sequence);
        sequences_.grow({feed.sequence, feed.tokens.size()}, arrays.copies);
        for (uint32_t i = 0; i < feed.tokens.size(); ++i) {
            if (feed.tokens.size() - i <= feed.predictions) {
                arrays.selected.push_back(static_cast<uint32_t>(arrays.tokens.size()));
            }
            arrays.tokens.push_back(feed.tokens[i]);
            arrays.positions.push_back(start + i);
            arrays.sequences.push_back(index);
        }
    }
    for (const auto &[group, from, to] : arrays.copies) {
        executor_->copy_page(group, from, to);
    }

    write_page_tables(feeds);
    for (const Feed &feed : feeds) {
        sequences_.slide_windows(feed.sequence);
    }
    return {.struct_size = sizeof(bp_step),
            .token_count = static_cast<uint32_t>(arrays.tokens.size()),
            .sequence_count = static_cast<uint32_t>(feeds.size()),
            .selected_count = static_cast<uint32_t>(arrays.selected.size()),
            .page_stride = arrays.page_stride,
            .tokens = arrays.tokens.data(),
            .positions = arrays.positions.data(),
            .sequences = arrays.sequences.data(),
            .selected = arrays.selected.data(),
            .page_tables = arrays.page_tables.data(),
            .output_rows = arrays.output_rows.data(),
            .outputs = arrays.outputs.data()};
}

// Writes the tables as [group][feed][page].
void Engine::write_page_tables(std::span<const Feed> feeds) {
    uint32_t *row = arrays_.page_tables.data();
    for (size_t group = 0; group < sequences_.group_count(); ++group) {
        for (const Feed &feed : feeds) {
            std::ranges::copy(sequences_.pages(feed.sequence, group), row);
            row += arrays_.page_stride;
        }
    }
}

} // namespace backplane
