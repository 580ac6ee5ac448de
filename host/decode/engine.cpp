#include "engine.hpp"

#include <algorithm>
#include <cstdlib>

#include <fmt/format.h>

#include "draft_heads.hpp"
#include "drafter.hpp"
#include "loading.hpp"
#include "log.hpp"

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

bool has_states(const ModelGraph &model) {
    return std::ranges::count(model.page_groups, BP_CACHE_STATE, &PageGroup::kind) != 0;
}

// Lets the model's states take drafts back, unless a device would then decline them.
void keep_history(ModelGraph &model, const std::vector<Device> &devices) {
    const bp_graph view = model.graph.view();
    std::vector<bp_node> nodes = model.graph.nodes;
    for (bp_node &node : nodes) {
        if (node.cache != BP_NONE && model.graph.caches[node.cache].kind == BP_CACHE_STATE) {
            const bp_node plain = node;
            node.flags |= BP_STATE_HISTORY;
            if (std::ranges::any_of(devices, [&](const Device &device) {
                    return device.supports(view, plain) && !device.supports(view, node);
                })) {
                return;
            }
        }
    }
    model.graph.nodes = std::move(nodes);
    model.keeps_history = has_states(model);
}

// Returns the model's graph with what drafts need. Nobody asked for the head that came with the
// model, so one that does not fit it only gets a warning.
ModelGraph graph_for(const Model &model, const std::vector<Device> &devices,
                     const EngineOptions &options) {
    ModelGraph graph = build_model_graph(model, options.candidates, options.context);
    if (max_verified_tokens(options.speculation, devices) == 1) {
        return graph;
    }
    keep_history(graph, devices);
    const Model *head = options.draft_head      ? options.draft_head
                        : options.uses_own_head ? own_draft_head(model)
                                                : nullptr;
    if (!head || (!graph.keeps_history && has_states(graph))) {
        return graph;
    }
    try {
        ModelGraph joined = with_draft_head(
            graph, build_draft_head(*head, model, graph, options.candidates, options.context));
        const bp_graph view = joined.graph.view();
        for (const bp_node &node : joined.graph.nodes) {
            if (node.op != BP_OP_SAMPLE && !devices.back().supports(view, node)) {
                throw std::invalid_argument(
                    fmt::format("{} cannot run it", devices.back().plugin_name));
            }
        }
        return joined;
    } catch (const std::exception &error) {
        const std::string problem =
            fmt::format("the head in {} cannot draft for {}: {}", head->path.string(),
                        model.path.string(), error.what());
        if (options.draft_head) {
            throw std::runtime_error(problem + "; give -md a head that was made for this model");
        }
        log_warning(problem + "; going on without it");
        return graph;
    }
}

} // namespace

Engine::Engine(const Model &model, const std::vector<Device> &devices, EngineOptions options)
    : Engine(graph_for(model, devices, options), [&](const ModelGraph &graph) {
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
    if (can_take_drafts_back()) {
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
      sequences_(model.page_groups, capacity_.page_counts, batch(), capacity_.history_pages),
      arrays_(capacity_.limits), greedy_(max_predictions(), greedy_sampling), inputs_(model) {
    needs_whole_tiles_ = model.whole_tile_tokens != 0;
    results_.resize(std::max(2U, capacity_.stages));
    copies_.reserve(max_sequences() * sequences_.group_count());
    if (model.draft_head) {
        head_ = std::make_unique<HeadRunner>(model, *executor_, sequences_);
    }
}

// The history of a state lies in its page table, and so is no longer than that.
uint32_t Engine::max_draft_length(size_t answers) const {
    const auto each = static_cast<uint32_t>(max_verified_tokens_ / answers);
    const uint32_t most = std::min(
        1 + max_draft_tokens, sequences_.has_state() ? capacity_.limits.max_pages : UINT32_MAX);
    return answers > max_drafted_answers ? 0 : std::clamp(each, 1U, most) - 1;
}

std::string Engine::summary() const {
    return fmt::format("{}; context {}{}", executor_->summary(), context(),
                       head_ ? "; with a draft head" : "");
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
                        feed.conditions ? *feed.conditions : plain, feed.next_token});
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
        append(feeds);
        executor_->submit(
            variant, arrays_.view(inputs_.fill(subgraphs_[variant], runs, sequences_, copies_)));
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
    sample(std::span(greedy_).first(results_[(submitted_ - 1) % results_.size()].rows));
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
    const StepResults &results = results_[waited_ % results_.size()];
    std::vector<Prediction> predictions;
    predictions.reserve(results.rows);
    for (size_t row = 0; row < results.rows; ++row) {
        predictions.push_back(results.prediction(row));
    }
    ++waited_;
    past_return([&] { executor_->wait(); });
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
    const StepResults &previous = results_[(submitted_ - 1) % results_.size()];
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
        growths.push_back(feed.growth());
        is_malformed |=
            feed.has_draft && sequences_.has_state() &&
            (!can_take_drafts_back() ||
             feed.tokens.size() > std::min(BP_MAX_HISTORY + 1U, capacity_.limits.max_pages));
        if (feed.next_token) {
            check_tokens({&*feed.next_token, 1}, 0);
        }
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
void Engine::reserve(std::span<const Feed> feeds, uint32_t subgraph, StepResults &results) {
    uint32_t rows = 0;
    uint32_t ranked_rows = 0;
    uint32_t logit_rows = 0;
    uint32_t hidden_rows = 0;
    size_t tokens = 0;
    uint32_t page_stride = 0;
    for (const Feed &feed : feeds) {
        rows += feed.predictions;
        tokens += feed.tokens.size();
        if (feed.predictions != 0) {
            ranked_rows = feed.logits >= Logits::ranked || !samples() ? rows : ranked_rows;
            logit_rows = feed.logits == Logits::all ? rows : logit_rows;
            hidden_rows = feed.wants_hidden && head_ ? rows : hidden_rows;
        }
        sequences_.reserve(feed.growth());
        const auto count = static_cast<uint32_t>(feed.tokens.size());
        page_stride = std::max({page_stride, pages_for(length(feed.sequence) + count),
                                feed.has_draft && sequences_.has_state() ? count : 0});
    }

    const Subgraph &ports = subgraphs_[subgraph];
    inputs_.reserve(ports, tokens, sequences_);
    arrays_.begin(ports, sequences_, feeds.size(), page_stride);
    arrays_.ask_for(logits_port, logit_rows, vocabulary_size_, results.logits);
    arrays_.ask_for(top_k_port, ranked_rows, top_k_width_, results.top_k);
    arrays_.ask_for(sample_port, samples() ? rows : 0, sample_width_, results.sample);
    arrays_.ask_for(hidden_port, hidden_rows, head_ ? head_->hidden_width() : 0, results.hidden);
    results.subgraph = subgraph;
    results.rows = rows;
}

// Windows slide only once all have grown, or one sequence could take a page that another still
// reads.
void Engine::append(std::span<const Feed> feeds) {
    copies_.clear();
    for (const Feed &feed : feeds) {
        const uint32_t first = sequences_.length(feed.sequence);
        sequences_.grow(feed.growth(), copies_);
        arrays_.add(sequences_, feed.sequence, first, feed.tokens, feed.predictions);
    }
    for (const auto &[group, from, to] : copies_) {
        executor_->copy_page(group, from, to);
    }
    for (const Feed &feed : feeds) {
        sequences_.slide_windows(feed.sequence);
    }
}

} // namespace backplane
