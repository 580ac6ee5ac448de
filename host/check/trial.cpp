#include "trial.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "backplane/helpers.h"
#include "reference_sampling.hpp"

namespace backplane::check {
namespace {

constexpr uint32_t state_table = Trial::default_limits.page_table_count - 1;

// Outputs start out as this, and so do the rows after them, which must stay that way.
constexpr float unwritten = std::numeric_limits<float>::quiet_NaN();

bool is_state(const bp_cache_info &cache) {
    return cache.kind == BP_CACHE_STATE;
}

// Returns the first position that a token can see through a page table. If nothing uses the table,
// that lies past all positions.
uint32_t first_visible(const Graph &graph, uint32_t table, uint32_t position) {
    uint32_t first = UINT32_MAX;
    for (const bp_node &node : graph.nodes) {
        if (node.cache != BP_NONE && !is_state(graph.caches[node.cache]) &&
            graph.caches[node.cache].page_table == table) {
            const uint32_t window =
                node.op == BP_OP_ATTENTION ? node.parameters.attention.window : 0;
            first = std::min(first, window == 0 || position < window ? 0 : position + 1 - window);
        }
    }
    return first;
}

uint32_t vocabulary_size(const Graph &graph) {
    for (const bp_node &node : graph.nodes) {
        if (node.op == BP_OP_EMBED && node.flags == 0) {
            return graph.weights[node.weights[0]].rows;
        }
    }
    return 1;
}

uint32_t row_count(const bp_value &value, const Step &step) {
    return value.rows == BP_ROWS_SELECTED ? step.selected.size() : step.tokens.size();
}

bool samples(const Graph &graph) {
    return graph.nodes.back().op == BP_OP_SAMPLE;
}

// Returns the number of outputs if the value is none of them.
size_t port_of(const Graph &graph, uint32_t value) {
    return std::ranges::find(graph.outputs, value) - graph.outputs.begin();
}

// Returns what BP_PREVIOUS_CHOICE means for each row: the device's own choice, if it gave one.
std::vector<int32_t> choices_of(const Graph &graph, const std::vector<Matrix> &exact,
                                const Step &step, const std::vector<std::vector<float>> &outputs) {
    const auto node = std::ranges::find(graph.nodes.rbegin(), graph.nodes.rend(),
                                        samples(graph) ? BP_OP_SAMPLE : BP_OP_TOP_K, &bp_node::op);
    if (node == graph.nodes.rend()) {
        return {};
    }
    const Matrix &best = exact[node->output];
    const size_t port = port_of(graph, node->output);
    std::vector<int32_t> choices(best.rows);
    for (size_t r = 0; r < best.rows; ++r) {
        const bool is_delivered = port < outputs.size() && r < step.output_rows[port];
        choices[r] =
            static_cast<int32_t>(is_delivered ? outputs[port][r * best.width] : best.row(r)[0]);
    }
    return choices;
}

} // namespace

Trial::Trial(const Device &device, uint32_t thread_count, std::string_view seed)
    : random_(seed), free_pages_(random_.permutation(page_count_)), session_(device, thread_count) {
}

// ---- Weights and caches ------------------------------------------------------------------------

WeightId Trial::matrix(bp_type type, uint32_t columns, uint32_t rows, MatrixOptions options) {
    const bp_weight_info info = {type, columns, rows, options.depth, options.hints};
    WeightData data = {.storage = random_.matrix(info, options.quants, options.gain),
                       .is_mapped = options.mapping != MatrixOptions::Mapping::none};
    if (const auto [first, end] = options.filled; first != 0 || end < columns) {
        const size_t element_bytes = data.storage.size() / (size_t{columns} * rows);
        for (size_t i = 0; i < data.storage.size(); ++i) {
            if (const size_t column = i / element_bytes % columns;
                column < first || column >= end) {
                data.storage[i] = std::byte();
            }
        }
    }
    if (options.mapping == MatrixOptions::Mapping::misaligned) {
        data.storage.insert(data.storage.begin(), std::byte());
        data.offset = 1;
    }
    return add_weight(info, std::move(data));
}

WeightId Trial::vector(const std::vector<float> &elements) {
    const std::span bytes = std::as_bytes(std::span(elements));
    return add_weight({BP_TYPE_F32, static_cast<uint32_t>(elements.size()), 1, 1},
                      {.storage = {bytes.begin(), bytes.end()}, .is_mapped = random_.sign() > 0});
}

WeightId Trial::frequencies(uint32_t pair_count) {
    std::vector<float> table(pair_count);
    for (uint32_t i = 0; i < pair_count; ++i) {
        table[i] = std::pow(10000.0, -static_cast<double>(i) / pair_count);
    }
    return vector(table);
}

void Trial::use_pages(uint32_t count, std::vector<uint32_t> usable) {
    page_count_ = count;
    free_pages_ = usable.empty() ? random_.permutation(count) : std::move(usable);
}

CacheId Trial::cache(uint32_t head_count, uint32_t head_size, uint32_t page_table, bp_type type) {
    return builder_.cache(
        {BP_CACHE_ATTENTION, type, head_count, head_size, page_count_, page_table});
}

CacheId Trial::latent_cache(uint32_t size, uint32_t page_table) {
    return builder_.cache({BP_CACHE_LATENT, BP_TYPE_F16, 1, size, page_count_, page_table});
}

CacheId Trial::state(uint32_t head_count, uint32_t head_size) {
    return builder_.cache(
        {BP_CACHE_STATE, BP_TYPE_F32, head_count, head_size, page_count_, state_table});
}

bool Trial::has_cache(bool of_states) const {
    return std::ranges::count(builder_.graph().caches, of_states, is_state) != 0;
}

WeightId Trial::add_weight(const bp_weight_info &info, WeightData data) {
    weight_data_.push_back(std::move(data));
    return builder_.weight(fmt::format("weight {}", weight_data_.size() - 1), info);
}

std::span<const std::byte> Trial::weight_bytes(uint32_t index) const {
    return std::span(weight_data_[index].storage).subspan(weight_data_[index].offset);
}

bp_weight *Trial::load_weight(uint32_t index) {
    if (!weights_.contains(index)) {
        const bp_weight_info &info = builder_.graph().weights[index];
        const WeightData &data = weight_data_[index];
        const std::span bytes = weight_bytes(index);
        const uint64_t row_bytes = bp_row_bytes(info.type, info.columns);
        const auto read = [=](uint64_t offset, std::span<std::byte> destination) {
            if (offset % row_bytes != 0 || destination.size() % row_bytes != 0 ||
                offset > bytes.size() || destination.size() > bytes.size() - offset) {
                throw Mismatch(fmt::format("{} bytes from {} on are not whole rows of the weight",
                                           destination.size(), offset));
            }
            std::ranges::copy(bytes.subspan(offset, destination.size()), destination.begin());
        };
        weights_.try_emplace(index, session_, info,
                             WeightSource{builder_.graph().weight_names[index], read,
                                          data.is_mapped ? bytes.data() : nullptr});
    }
    return weights_.at(index).handle();
}

// ---- Programs ----------------------------------------------------------------------------------

Graph Trial::take_new_part() {
    const size_t first_value = programs_.empty() ? 0 : programs_.back().graph.values.size();
    const auto is_old = [&](uint32_t value) { return value < first_value; };
    Graph part = builder_.graph();
    std::erase_if(part.nodes, [&](const bp_node &node) { return is_old(node.output); });
    std::erase_if(part.inputs, is_old);
    std::erase_if(part.outputs, is_old);
    return part;
}

// Returns the graph that the device gets.
Graph Trial::leave_out_declined(Graph &graph, Declined declined) const {
    const Graph whole = graph;
    const auto is_declined = [&](const bp_node &node) {
        return !device().supports(whole.view(), node);
    };
    const auto is_in = [](const std::vector<uint32_t> &ports, uint32_t value) {
        return std::ranges::count(ports, value) != 0;
    };
    for (const bp_node &node : whole.nodes | std::views::filter(is_declined)) {
        const bool is_output = is_in(whole.outputs, node.output);
        if (node.op == BP_OP_ROUTE_EXPERTS && !is_output && is_in(whole.inputs, node.inputs[0])) {
            continue;
        }
        if (declined == Declined::unsupported || graph.outputs.size() == 1) {
            throw Unsupported(fmt::format("it declines a node of {}", operation_name(node.op)));
        }
        std::erase(graph.outputs, node.output);
    }

    // What no output needs any more goes too.
    std::set<uint32_t> needed(graph.outputs.begin(), graph.outputs.end());
    for (auto node = whole.nodes.rbegin(); node != whole.nodes.rend(); ++node) {
        if (needed.contains(node->output) || declined == Declined::unsupported) {
            needed.insert(node->output);
            needed.insert(std::begin(node->inputs), std::end(node->inputs));
        }
    }
    std::erase_if(graph.nodes, [&](const bp_node &node) { return !needed.contains(node.output); });
    std::erase_if(graph.inputs, [&](uint32_t value) { return !needed.contains(value); });

    Graph own = graph;
    std::erase_if(own.nodes, is_declined);
    for (const bp_node &node : graph.nodes | std::views::filter(is_declined)) {
        own.inputs.push_back(node.output);
    }
    return own;
}

size_t Trial::compile(const GraphLimits &limits, Declined declined) {
    sample();
    Graph graph = take_new_part();
    graph.limits = limits;
    graph.limits.max_tokens = fitting(limits.max_tokens);
    graph.limits.max_selected = fitting(limits.max_selected);
    graph.limits.max_sequences = fitting(limits.max_sequences);
    Graph own = leave_out_declined(graph, declined);
    Graph stand_ins = graph;
    std::erase_if(stand_ins.nodes, [&](const bp_node &node) {
        return std::ranges::count(own.inputs, node.output) == 0;
    });
    const bp_graph view = own.view();
    estimate_memory(session_.device(), {&view, 1}); // any figure will do, but a failure will not

    std::vector<bp_weight *> weights(graph.weights.size());
    std::vector<bp_cache *> caches(graph.caches.size());
    for (const bp_node &node : own.nodes) {
        for (const uint32_t index : node.weights) {
            if (index != BP_NONE) {
                weights[index] = load_weight(index);
            }
        }
        if (node.cache != BP_NONE) {
            const auto made = caches_.try_emplace(node.cache, session_, graph.caches[node.cache]);
            caches[node.cache] = made.first->second.handle();
        }
    }

    std::vector<Judge> judges;
    for (const uint32_t value : graph.outputs) {
        judges.emplace_back(graph, value);
    }
    Program program(session_, view, weights, caches);
    current_ = &programs_.emplace_back(CheckedProgram{.graph = std::move(graph),
                                                      .stand_ins = std::move(stand_ins),
                                                      .judges = std::move(judges),
                                                      .program = std::move(program)});

    // The plugin has only borrowed these.
    wipe(own.nodes, own.values, own.weights, own.caches, own.inputs, own.outputs, weights, caches);
    return programs_.size() - 1;
}

// ---- Sequences and their pages -----------------------------------------------------------------

// Each table numbers the pages differently, which shows up a plugin that reads the wrong one.
uint32_t Trial::page_in_table(uint32_t page, uint32_t table) const {
    return (page + table) % page_count_;
}

uint32_t Trial::take_page() {
    const uint32_t page = free_pages_.at(free_pages_.size() - 1);
    free_pages_.pop_back();
    return page;
}

// Returns the new page.
uint32_t Trial::copy_page(uint32_t page, bool of_states) {
    const uint32_t copy = take_page();
    for (auto &[index, cache] : caches_) {
        const bp_cache_info &info = builder_.graph().caches[index];
        if (is_state(info) != of_states) {
            continue;
        }
        const uint32_t from = page_in_table(page, info.page_table);
        const uint32_t to = page_in_table(copy, info.page_table);
        cache.copy_page(from, to);
        if (current_->in_flight.empty()) {
            reference_.copy_page(index, from, to);
        } else {
            current_->in_flight.back().copies_after.push_back({index, from, to});
        }
    }
    return copy;
}

Sequence Trial::fork(const Sequence &parent) {
    Sequence child = parent;
    if (has_cache(/*of_states=*/false) && parent.length % BP_PAGE_TOKENS != 0) {
        child.pages.back() = copy_page(parent.pages.back(), /*of_states=*/false);
    }
    if (has_cache(/*of_states=*/true)) {
        child.state_page = copy_page(parent.state_page, /*of_states=*/true);
    }
    return child;
}

void Trial::rewind(Sequence &sequence, uint32_t tokens) {
    if (tokens != 0) {
        std::swap(sequence.state_page, sequence.history.at(tokens - 1));
    }
    sequence.length -= tokens;
    std::ranges::copy(std::exchange(sequence.history, {}), std::back_inserter(free_pages_));
}

void Trial::release(Sequence &sequence) {
    free_pages_.insert(free_pages_.end(), sequence.pages.begin(), sequence.pages.end());
    if (sequence.state_page != BP_NONE) {
        free_pages_.push_back(sequence.state_page);
    }
    sequence = {};
}

// Entries that no token can see name a page that does not exist.
void Trial::fill_page_tables(Step &step, const std::vector<Chunk> &chunks) {
    const Graph &graph = current_->graph;
    for (const auto &[sequence, token_count, wants_history] : chunks) {
        const uint32_t needed = (sequence->length + BP_PAGE_TOKENS - 1) / BP_PAGE_TOKENS;
        step.page_stride = std::max(step.page_stride, needed);
        while (has_cache(/*of_states=*/false) && sequence->pages.size() < needed) {
            sequence->pages.push_back(take_page());
        }
        if (has_cache(/*of_states=*/true) && sequence->state_page == BP_NONE) {
            sequence->state_page = take_page();
        }
        if (wants_history) {
            step.page_stride = std::max(step.page_stride, token_count);
            sequence->history.resize(token_count - 1);
            std::ranges::generate(sequence->history, [&] { return take_page(); });
        }
    }
    for (uint32_t table = 0; table < graph.limits.page_table_count; ++table) {
        for (const auto &[sequence, token_count, wants_history] : chunks) {
            const uint32_t first = first_visible(graph, table, sequence->length - token_count);
            for (uint32_t i = 0; i < step.page_stride; ++i) {
                const bool is_seen = i >= first / BP_PAGE_TOKENS && i < sequence->pages.size();
                step.page_tables.push_back(is_seen ? page_in_table(sequence->pages[i], table)
                                                   : BP_NONE);
            }
            if (table == state_table && sequence->state_page != BP_NONE) {
                auto entry = step.page_tables.end() - step.page_stride;
                *entry = page_in_table(sequence->state_page, table);
                for (const uint32_t page : sequence->history) {
                    *++entry = page_in_table(page, table);
                }
            }
        }
    }
}

// ---- Steps -------------------------------------------------------------------------------------

uint32_t Trial::fitting(uint32_t wanted) const {
    const uint32_t most = device().info.max_step_tokens;
    return most == 0 ? wanted : std::min(wanted, most);
}

Step Trial::step(const std::vector<Chunk> &chunks) {
    const Graph &graph = current_->graph;
    Step step;
    for (const auto &[sequence, token_count, wants_history] : chunks) {
        for (uint32_t i = 0; i < token_count; ++i) {
            step.tokens.push_back(static_cast<int32_t>(random_.below(vocabulary_size(graph))));
            step.positions.push_back(sequence->length++);
            step.sequences.push_back(step.sequence_count);
        }
        ++step.sequence_count;
    }
    if (fitting(step.tokens.size()) < step.tokens.size()) {
        throw Unsupported(fmt::format("a step of {} tokens is more than its max_step_tokens",
                                      step.tokens.size()));
    }
    fill_page_tables(step, chunks);

    step.selected = random_.permutation(step.tokens.size());
    step.selected.resize(std::min<size_t>(step.selected.size(), graph.limits.max_selected));
    for (const uint32_t value : graph.inputs) {
        const bp_value &shape = graph.values[value];
        step.inputs.push_back(random_.normal(size_t{row_count(shape, step)} * shape.width));
    }
    step.output_rows.assign(graph.outputs.size(), UINT32_MAX);
    step.sampling.resize(samples(graph) ? step.selected.size() : 0);
    if (adjust_) {
        adjust_(step);
    }
    return step;
}

void Trial::submit(Step step) {
    sample();
    const Graph &graph = current_->graph;
    Submission &submission = current_->in_flight.emplace_back();
    std::vector<float *> outputs;
    for (size_t port = 0; port < graph.outputs.size(); ++port) {
        const bp_value &shape = graph.values[graph.outputs[port]];
        const size_t rows = row_count(shape, step);
        step.output_rows[port] = std::min<size_t>(step.output_rows[port], rows);
        float *output = submission.outputs.emplace_back((rows + 1) * shape.width, unwritten).data();
        outputs.push_back(step.output_rows[port] == 0 ? nullptr : output);
    }
    step.sampling.resize(samples(graph) ? step.selected.size() : 0);
    submission.step = step;
    if (const Graph &stand_ins = current_->stand_ins; !stand_ins.nodes.empty()) {
        const std::vector<Matrix> exact = run_reference(stand_ins, step);
        for (const bp_node &node : stand_ins.nodes) {
            const std::vector<double> &elements = exact[node.output].elements;
            step.inputs.emplace_back(elements.begin(), elements.end());
        }
    }
    const LentStep lent(std::move(step), outputs);
    submission.submitted_at = std::chrono::steady_clock::now();
    current_->program.submit(lent.view());
    owes_sampling_ = samples(graph);
}

void Trial::sample() {
    if (std::exchange(owes_sampling_, false)) {
        current_->program.sample(LentSampling(current_->in_flight.back().step.sampling).view());
    }
}

Trial::Outputs Trial::wait() {
    if (steps_in_flight() == 1) {
        sample();
    }
    current_->program.wait();
    sample();
    Submission submission = std::move(current_->in_flight.front());
    current_->in_flight.pop_front();

    const Graph &graph = current_->graph;
    Step &step = submission.step;
    for (int32_t &token : step.tokens) {
        token = token < 0 ? current_->choices.at(BP_PREVIOUS_CHOICE(token)) : token;
    }
    std::vector<Matrix> exact = run_reference(graph, step);
    for (const auto &[cache, from, to] : submission.copies_after) {
        reference_.copy_page(cache, from, to);
    }
    judge_outputs(submission, exact, LentSampling(step.sampling).view());
    current_->choices = choices_of(graph, exact, step, submission.outputs);
    return std::move(submission.outputs);
}

// The reference gets a weight only now, since its copy in float64 is large.
std::vector<Matrix> Trial::run_reference(const Graph &graph, const Step &step) {
    for (const bp_node &node : graph.nodes) {
        for (const uint32_t index : node.weights) {
            if (index != BP_NONE && !reference_.has_weight(index)) {
                reference_.set_weight(index, graph.weights[index], weight_bytes(index));
            }
        }
    }
    return reference_.run(graph, LentStep(step).view(), LentSampling(step.sampling).view());
}

void Trial::judge_outputs(const Submission &submission, std::vector<Matrix> &exact,
                          std::span<const bp_sampling> sampling) {
    const Graph &graph = current_->graph;
    const Step &step = submission.step;
    const std::string name = fmt::format("a step of {} tokens from position {}", step.tokens.size(),
                                         step.positions.front());
    const auto delivered = [&](size_t port) {
        const size_t count = step.output_rows[port] * exact[graph.outputs[port]].width;
        return std::span(submission.outputs[port]).first(count);
    };
    for (size_t port = 0; port < graph.outputs.size(); ++port) {
        if (!std::ranges::all_of(
                std::span(submission.outputs[port]).subspan(delivered(port).size()),
                [](float x) { return std::isnan(x); })) {
            throw Mismatch(fmt::format("output {} of {} was written past the {} rows asked for",
                                       port, name, step.output_rows[port]));
        }
        // A choice depends on the last bits of the logits, so it is judged on the device's own.
        const bp_node &last = graph.nodes.back();
        if (const size_t logits = port_of(graph, last.inputs[0]);
            samples(graph) && graph.outputs[port] == last.output && logits < port) {
            std::ranges::copy(delivered(logits), exact[last.inputs[0]].elements.begin());
            exact[last.output] = check::sample(exact[last.inputs[0]], sampling);
        }
        if (const uint32_t value = graph.outputs[port];
            std::ranges::find(graph.nodes, value, &bp_node::output)->op == BP_OP_CHOOSE_BLOCKS) {
            adopt_near_ties(delivered(port), reference_.block_scores(value), exact[value]);
        }
        current_->judges[port].compare(delivered(port), exact, name, sampling);
    }
}

Trial::Outputs Trial::run(Step step) {
    submit(std::move(step));
    return wait();
}

double Trial::time(Step step) {
    submit(std::move(step));
    sample();
    current_->program.wait();
    const std::chrono::duration<double> taken =
        std::chrono::steady_clock::now() - current_->in_flight.front().submitted_at;
    current_->in_flight.pop_front();
    return taken.count();
}

void Trial::run_every_size(const std::function<void(Step &)> &adjust) {
    Sequence sequence;
    // Small steps follow large ones, and so meet what those left in scratch memory.
    for (const uint32_t token_count : {1, 2, 133, 3, 70, 4, 33, 5, 17, 8, 16, 9, 1}) {
        Step next = step({{&sequence, fitting(token_count)}});
        if (adjust) {
            adjust(next);
        }
        run(std::move(next));
    }
    release(sequence);
}

void Trial::run_mixed_batches() {
    Sequence a;
    Sequence b;
    Sequence c;
    Sequence d;
    const auto beside = [&](uint32_t others, uint32_t wanted) {
        return std::max(fitting(others + wanted), others + 1) - others;
    };
    run(step({{&a, beside(6, 63)}, {&b, 1}, {&c, 5}}));
    run(step({{&b, beside(4, 70)}, {&a, 1}, {&d, 2}, {&c, 1}}));
    run(step({{&a, 1}, {&b, 1}, {&c, 1}, {&d, 1}}));
    run(step({{&d, 1}, {&b, 1}, {&a, beside(2, 17)}}));
}

void Trial::extend(Sequence &sequence, std::initializer_list<uint32_t> token_counts) {
    for (const uint32_t token_count : token_counts) {
        run(step({{&sequence, fitting(token_count)}}));
    }
}

double Trial::finish() {
    double worst = 0;
    for (CheckedProgram &program : programs_) {
        for (Judge &judge : program.judges) {
            worst = std::max(worst, judge.finish());
        }
    }
    return worst;
}

} // namespace backplane::check
