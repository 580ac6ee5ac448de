#include "encoder.hpp"

#include <algorithm>
#include <numeric>

#include <fmt/core.h>

#include "loading.hpp"

namespace backplane {
namespace {

// Each sequence rounds its length up to whole pages. A cache has room for that in so many of them.
constexpr uint32_t padded_sequences = 32;

uint32_t count_embedded_tokens(const Graph &graph) {
    uint32_t count = INT32_MAX;
    for (const bp_node &node : graph.nodes) {
        if (node.op == BP_OP_EMBED && (node.flags & BP_EMBED_BY_POSITION) == 0) {
            count = std::min(count, graph.weights[node.weights[0]].rows);
        }
    }
    return count;
}

EngineOptions encoder_options(EngineOptions options, const EncoderLimits &limits, bool has_caches) {
    options.context = limits.length;
    options.batch = std::max(limits.tokens, limits.length);
    options.sequences = std::min(limits.sequences, options.batch);
    options.predictions = limits.selected;
    options.wanted_sequences = 0;
    options.sizes_cache_for_one = false;
    options.cache_type = BP_TYPE_F16;
    options.shares_cache = true;
    options.cache_tokens =
        options.batch +
        (has_caches ? std::min(options.sequences, padded_sequences) * BP_PAGE_TOKENS : 0);
    return options;
}

} // namespace

std::span<const float> EncoderOutputs::rows(std::string_view port, size_t sequence) const {
    const Matrix &matrix = matrices_[ports_->output_index(port)];
    const std::vector<uint32_t> &first = first_rows_[matrix.shape.rows];
    const size_t width = matrix.shape.width;
    return std::span(matrix.numbers)
        .subspan(first.at(sequence) * width, (first.at(sequence + 1) - first[sequence]) * width);
}

Encoder::Encoder(const ModelGraph &model, const std::vector<Device> &devices, EngineOptions options,
                 const EncoderLimits &limits)
    : subgraphs_(model.graph.subgraphs), values_(model.graph.values),
      page_groups_(model.page_groups), vocabulary_size_(count_embedded_tokens(model.graph)),
      executor_(place_and_load(model, devices,
                               encoder_options(std::move(options), limits, !page_groups_.empty()))),
      capacity_(executor_->capacity()), limits_{.length = capacity_.context,
                                                .tokens = capacity_.limits.max_tokens,
                                                .sequences = capacity_.limits.max_sequences,
                                                .selected = capacity_.limits.max_selected} {}

Placement Encoder::plan(const ModelGraph &model, const std::vector<Device> &devices,
                        EngineOptions options, const EncoderLimits &limits) {
    return place(model, devices,
                 encoder_options(std::move(options), limits, !model.page_groups.empty()));
}

Encoder::Load Encoder::Load::with(uint32_t length, size_t selected_count) const {
    return {tokens + length, sequences + 1, selected + selected_count, pages + pages_for(length)};
}

bool Encoder::fits(const Load &load) const {
    for (size_t group = 0; group < page_groups_.size(); ++group) {
        const bool is_state = page_groups_[group].kind == BP_CACHE_STATE;
        if ((is_state ? load.sequences : load.pages) > capacity_.page_counts[group]) {
            return false;
        }
    }
    return load.tokens <= limits_.tokens && load.sequences <= limits_.sequences &&
           load.selected <= limits_.selected;
}

void Encoder::check_tokens(std::span<const int32_t> tokens) const {
    for (const int64_t token : tokens) {
        if (token < 0 || token >= vocabulary_size_) {
            throw std::invalid_argument(fmt::format("token {} has no embedding: the model has {}",
                                                    token, vocabulary_size_));
        }
    }
}

// Plugins trust a step, so nothing out of range may reach them.
void Encoder::check(std::span<const EncoderSequence> sequences, uint32_t subgraph) const {
    const std::vector<Port> &ports = subgraphs_.at(subgraph).inputs;
    Load load;
    for (const EncoderSequence &sequence : sequences) {
        check_tokens(sequence.tokens);
        const auto is_well_formed = [&](const EncoderInput &input) {
            const auto port = std::ranges::find(ports, input.port, &Port::name);
            if (port == ports.end()) {
                return false;
            }
            const bp_value shape = values_[port->value];
            return input.rows.size() == shape.width * (shape.rows == BP_ROWS_TOKENS
                                                           ? size_t{sequence.length}
                                                           : sequence.selected.size());
        };
        if (sequence.length == 0 || sequence.length > limits_.length ||
            !(sequence.tokens.empty() || sequence.tokens.size() == sequence.length) ||
            !std::ranges::all_of(sequence.inputs, is_well_formed) ||
            std::ranges::any_of(sequence.selected,
                                [&](uint32_t place) { return place >= sequence.length; })) {
            throw std::logic_error("a sequence does not suit the encoder's length or its ports");
        }
        load = load.with(sequence.length, sequence.selected.size());
    }
    if (sequences.empty() || !fits(load) || submitted_ - waited_ == results_.size()) {
        throw std::logic_error("the step exceeds the encoder's limits");
    }
}

void Encoder::pack_tokens(std::span<const EncoderSequence> sequences, EncoderOutputs &results) {
    tokens_.clear();
    for (auto *array : {&positions_, &sequences_, &selected_}) {
        array->clear();
    }
    results.first_rows_.fill({0});
    for (uint32_t index = 0; index < sequences.size(); ++index) {
        const EncoderSequence &sequence = sequences[index];
        const auto first = static_cast<uint32_t>(tokens_.size());
        const uint32_t end = first + sequence.length;
        tokens_.insert(tokens_.end(), sequence.tokens.begin(), sequence.tokens.end());
        tokens_.resize(end);
        sequences_.resize(end, index);
        positions_.resize(end);
        std::iota(positions_.begin() + first, positions_.end(), 0U);
        for (const uint32_t place : sequence.selected) {
            selected_.push_back(first + place);
        }
        results.first_rows_[BP_ROWS_TOKENS].push_back(end);
        results.first_rows_[BP_ROWS_SELECTED].push_back(static_cast<uint32_t>(selected_.size()));
    }
}

void Encoder::pack_inputs(std::span<const EncoderSequence> sequences,
                          const EncoderOutputs &results) {
    const std::vector<Port> &ports = results.ports_->inputs;
    inputs_.resize(ports.size());
    for (size_t port = 0; port < ports.size(); ++port) {
        const bp_value shape = values_[ports[port].value];
        std::vector<float> &matrix = inputs_[port];
        matrix.clear();
        for (size_t index = 0; index < sequences.size(); ++index) {
            const std::span<const EncoderInput> given = sequences[index].inputs;
            if (const auto input = std::ranges::find(given, ports[port].name, &EncoderInput::port);
                input != given.end()) {
                matrix.insert(matrix.end(), input->rows.begin(), input->rows.end());
            }
            matrix.resize(size_t{results.first_rows_[shape.rows][index + 1]} * shape.width);
        }
    }
}

// Writes the tables as [group][sequence][page], and returns their stride.
uint32_t Encoder::assign_pages(std::span<const EncoderSequence> sequences) {
    const uint32_t stride =
        pages_for(std::ranges::max_element(sequences, {}, &EncoderSequence::length)->length);
    page_tables_.assign(page_groups_.size() * sequences.size() * stride, 0);
    uint32_t *row = page_tables_.data();
    for (const PageGroup &group : page_groups_) {
        uint32_t next = 0;
        for (const EncoderSequence &sequence : sequences) {
            const uint32_t count = group.kind == BP_CACHE_STATE ? 1 : pages_for(sequence.length);
            std::iota(row, row + count, next);
            next += count;
            row += stride;
        }
    }
    return stride;
}

void Encoder::submit(std::span<const EncoderSequence> sequences, uint32_t subgraph) {
    check(sequences, subgraph);
    EncoderOutputs &results = results_[submitted_ % results_.size()];
    results.ports_ = &subgraphs_[subgraph];
    pack_tokens(sequences, results);
    pack_inputs(sequences, results);
    const uint32_t page_stride = assign_pages(sequences);

    std::vector<const float *> inputs;
    for (const std::vector<float> &matrix : inputs_) {
        inputs.push_back(matrix.data());
    }
    std::vector<uint32_t> output_rows;
    std::vector<float *> outputs;
    results.matrices_.resize(results.ports_->outputs.size());
    for (const Port &port : results.ports_->outputs) {
        EncoderOutputs::Matrix &matrix = results.matrices_[outputs.size()];
        matrix.shape = values_[port.value];
        output_rows.push_back(results.first_rows_[matrix.shape.rows].back());
        matrix.numbers.resize(
            std::max(matrix.numbers.size(), size_t{output_rows.back()} * matrix.shape.width));
        outputs.push_back(matrix.numbers.data());
    }

    executor_->submit(subgraph, {.struct_size = sizeof(bp_step),
                                 .token_count = static_cast<uint32_t>(tokens_.size()),
                                 .sequence_count = static_cast<uint32_t>(sequences.size()),
                                 .selected_count = static_cast<uint32_t>(selected_.size()),
                                 .page_stride = page_stride,
                                 .tokens = tokens_.data(),
                                 .positions = positions_.data(),
                                 .sequences = sequences_.data(),
                                 .selected = selected_.data(),
                                 .page_tables = page_tables_.data(),
                                 .inputs = inputs.data(),
                                 .output_rows = output_rows.data(),
                                 .outputs = outputs.data()});
    ++submitted_;
}

const EncoderOutputs &Encoder::wait() {
    if (submitted_ == waited_) {
        throw std::logic_error("no step is in flight");
    }
    const EncoderOutputs &results = results_[waited_++ % results_.size()];
    executor_->wait();
    return results;
}

} // namespace backplane
