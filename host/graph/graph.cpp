#include "graph.hpp"

#include <algorithm>
#include <stdexcept>

#include <fmt/core.h>

#include "backplane/names.h"

namespace backplane {
namespace {

template <typename Element>
bp_array array_of(const std::vector<Element> &elements) {
    return {elements.data(), static_cast<uint32_t>(elements.size()), sizeof(Element)};
}

} // namespace

size_t Subgraph::output_index(std::string_view name) const {
    const auto port = std::ranges::find(outputs, name, &Port::name);
    if (port == outputs.end()) {
        throw std::out_of_range(fmt::format("the graph has no output named '{}'", name));
    }
    return static_cast<size_t>(port - outputs.begin());
}

uint32_t Graph::subgraph_of(uint32_t value) const {
    const auto next = std::ranges::upper_bound(subgraphs, value, {}, &Subgraph::first_value);
    return static_cast<uint32_t>(next - subgraphs.begin() - 1);
}

std::vector<uint32_t> Graph::values_in(uint32_t subgraph, std::vector<uint32_t> mixed) const {
    std::erase_if(mixed, [&](uint32_t value) { return subgraph_of(value) != subgraph; });
    return mixed;
}

uint32_t Graph::output(std::string_view name) const {
    return subgraphs[0].outputs[subgraphs[0].output_index(name)].value;
}

bp_graph Graph::view(const std::vector<bp_node> &own_nodes, const std::vector<uint32_t> &own_inputs,
                     const std::vector<uint32_t> &own_outputs) const {
    return {.struct_size = sizeof(bp_graph),
            .max_tokens = limits.max_tokens,
            .max_selected = limits.max_selected,
            .max_sequences = limits.max_sequences,
            .max_pages = limits.max_pages,
            .page_table_count = limits.page_table_count,
            .nodes = array_of(own_nodes),
            .values = array_of(values),
            .weights = array_of(weights),
            .caches = array_of(caches),
            .inputs = array_of(own_inputs),
            .outputs = array_of(own_outputs)};
}

std::string_view operation_name(uint32_t op) {
    return bp_operation_name(op);
}

} // namespace backplane
