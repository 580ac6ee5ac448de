#include "head_runner.hpp"

#include <algorithm>
#include <cmath>

#include "engine.hpp"

namespace backplane {
namespace {

uint32_t output_width(const Graph &graph, const Subgraph &ports, std::string_view port) {
    return graph.values[ports.outputs[ports.output_index(port)].value].width;
}

} // namespace

HeadRunner::HeadRunner(const ModelGraph &model, Executor &executor, const Sequences &sequences)
    : facts_(model.draft_head.value_or(DraftHeadFacts())),
      subgraph_(static_cast<uint32_t>(model.graph.subgraphs.size() - 1)),
      ports_(model.graph.subgraphs.back()),
      hidden_width_(output_width(model.graph, ports_, hidden_port)),
      top_k_width_(output_width(model.graph, ports_, top_k_port)),
      sample_width_(output_width(model.graph, ports_, sample_port)), executor_(executor),
      capacity_(executor.capacity()), sequences_(sequences), arrays_(capacity_.limits) {}

uint32_t HeadRunner::end_of(uint32_t sequence) const {
    return std::min(pages_for(sequences_.length(sequence)) * BP_PAGE_TOKENS, capacity_.context);
}

std::vector<HeadGuess> HeadRunner::run(std::span<const HeadFeed> feeds) {
    uint32_t end = 0;
    hidden_.clear();
    next_positions_.clear();
    for (const HeadFeed &feed : feeds) {
        const auto own_end = static_cast<uint32_t>(feed.first + feed.tokens.size());
        if (own_end > end_of(feed.sequence) ||
            feed.hidden.size() != feed.tokens.size() * hidden_width_) {
            throw std::logic_error("a draft head's step does not fit its sequence");
        }
        end = std::max(end, own_end);
        hidden_.insert(hidden_.end(), feed.hidden.begin(), feed.hidden.end());
        for (uint32_t position = feed.first; position < own_end; ++position) {
            next_positions_.push_back(static_cast<float>(position + 1));
        }
    }
    const auto rows = static_cast<uint32_t>(std::ranges::count(feeds, true, &HeadFeed::guesses));
    arrays_.begin(ports_, sequences_, feeds.size(), pages_for(end));
    arrays_.ask_for(top_k_port, capacity_.samples ? 0 : rows, top_k_width_, results_.top_k);
    arrays_.ask_for(sample_port, capacity_.samples ? rows : 0, sample_width_, results_.sample);
    arrays_.ask_for(hidden_port, rows, hidden_width_, results_.hidden);
    for (const HeadFeed &feed : feeds) {
        arrays_.add(sequences_, feed.sequence, feed.first, feed.tokens, feed.guesses ? 1 : 0);
    }
    std::vector<const float *> inputs;
    for (const Port &port : ports_.inputs) {
        inputs.push_back(port.name == hidden_port ? hidden_.data() : next_positions_.data());
    }
    const std::vector<bp_sampling> greedy(rows, greedy_sampling);

    past_return([&] {
        executor_.submit(subgraph_, arrays_.view(inputs.data()));
        if (capacity_.samples) {
            executor_.sample(greedy);
        }
        executor_.wait();
    });

    std::vector<HeadGuess> guesses;
    for (size_t row = 0; row < rows; ++row) {
        const Prediction prediction = results_.prediction(row);
        const int32_t best = prediction.best();
        guesses.push_back({facts_.token_ids.empty() ? best : facts_.token_ids.at(best),
                           std::exp(prediction.score(best)), prediction.hidden()});
    }
    return guesses;
}

} // namespace backplane
