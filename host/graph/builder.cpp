// GraphBuilder's tables, and the checks that its operations share.
#include <algorithm>

#include "graph.hpp"
#include "shape_checks.hpp"

namespace backplane {
namespace {

// Returns the new element's index.
template <typename Element>
uint32_t push(std::vector<Element> &elements, const Element &element) {
    elements.push_back(element);
    return static_cast<uint32_t>(elements.size() - 1);
}

const char *rows_name(bp_value value) {
    return value.rows == BP_ROWS_TOKENS ? "token" : "selected token";
}

} // namespace

// ---- Tables ------------------------------------------------------------------------------------

ValueId GraphBuilder::input(uint32_t width, uint32_t rows, std::string name) {
    require(width > 0, "input", "its width is 0");
    graph_.inputs.push_back(push(graph_.values, {rows, width}));
    graph_.subgraphs.back().inputs.push_back({std::move(name), graph_.inputs.back()});
    return {graph_.inputs.back()};
}

WeightId GraphBuilder::weight(std::string name, const bp_weight_info &info) {
    const bp_type_traits traits = bp_traits(info.type);
    require(traits.name, name, "its type, number {}, is unknown", info.type);
    require(info.columns > 0 && info.rows > 0 && info.depth > 0, name,
            "its shape, {} x {} x {}, is not that of a matrix", info.columns, info.rows,
            info.depth);
    require(is_multiple(info.columns, traits.block_length), name,
            "its rows of {} are not whole {} blocks of {}", info.columns, traits.name,
            traits.block_length);
    graph_.weight_names.push_back(std::move(name));
    return {push(graph_.weights, info)};
}

CacheId GraphBuilder::cache(const bp_cache_info &info) {
    require(info.head_count > 0 && info.head_size > 0, "cache", "it has {} heads of size {}",
            info.head_count, info.head_size);
    require(info.page_table < graph_.limits.page_table_count, "cache",
            "it names page table {}, but there are only {}", info.page_table,
            graph_.limits.page_table_count);
    return {push(graph_.caches, info)};
}

uint32_t GraphBuilder::output(ValueId x, std::string name) {
    require(x.index >= graph_.subgraphs.back().first_value && x.index < graph_.values.size() &&
                std::ranges::count(graph_.inputs, x.index) == 0,
            "output", "value {} is the result of no node", x.index);
    require(std::ranges::count(graph_.outputs, x.index) == 0, "output", "value {} is one already",
            x.index);
    graph_.outputs.push_back(x.index);
    return push(graph_.subgraphs.back().outputs, {std::move(name), x.index});
}

void GraphBuilder::begin_subgraph() {
    graph_.subgraphs.push_back({.first_value = static_cast<uint32_t>(graph_.values.size())});
}

void GraphBuilder::copy_first_subgraph(WeightId replaced, WeightId replacement) {
    begin_subgraph();
    const Graph source = graph_;
    const uint32_t offset = source.subgraphs.back().first_value;
    graph_.values.insert(graph_.values.end(), source.values.begin(),
                         source.values.begin() + source.subgraphs[1].first_value);
    for (bp_node node : source.nodes) {
        if (source.subgraph_of(node.output) == 0) {
            for (uint32_t &value : node.inputs) {
                value += value == BP_NONE ? 0 : offset;
            }
            node.output += offset;
            std::ranges::replace(node.weights, replaced.index, replacement.index);
            graph_.nodes.push_back(node);
        }
    }
    for (const auto &[name, value] : source.subgraphs[0].inputs) {
        graph_.inputs.push_back(value + offset);
        graph_.subgraphs.back().inputs.push_back({name, value + offset});
    }
    for (const auto &[name, value] : source.subgraphs[0].outputs) {
        output({value + offset}, name);
    }
}

// ---- What operations share ---------------------------------------------------------------------

void GraphBuilder::check_shape(uint32_t op, ValueId x, bp_value expected) const {
    require(shape(x).rows == expected.rows && width(x) == expected.width, operation_name(op),
            "an input has {} elements for each {}, where {} for each {} are needed", width(x),
            rows_name(shape(x)), expected.width, rows_name(expected));
}

void GraphBuilder::check_vector(uint32_t op, WeightId w, uint32_t length) const {
    check_floats(op, w, length, 1);
}

void GraphBuilder::check_required(uint32_t op, std::initializer_list<WeightId> vectors,
                                  uint32_t length) const {
    for (const WeightId vector : vectors) {
        require(vector.index != BP_NONE, operation_name(op), "a vector of {} is missing", length);
        check_vector(op, vector, length);
    }
}

// Returns the node that wrote `x`, an input of `op` that only `writer_op` can give.
const bp_node &GraphBuilder::writer_of(uint32_t op, ValueId x, uint32_t writer_op) const {
    const auto writer =
        std::ranges::find(graph_.nodes.rbegin(), graph_.nodes.rend(), x.index, &bp_node::output);
    require(writer != graph_.nodes.rend() && writer->op == writer_op, operation_name(op),
            "value {} is not the result of {}", x.index, operation_name(writer_op));
    return *writer;
}

// An optional weight that is absent passes.
void GraphBuilder::check_floats(uint32_t op, WeightId w, uint32_t columns, uint32_t rows) const {
    if (w.index != BP_NONE) {
        check_single(op, w);
        require(info(w).type == BP_TYPE_F32 && info(w).rows == rows && info(w).columns == columns,
                operation_name(op), "{} is {} x {} of {}, where an f32 {} is needed", name(w),
                info(w).columns, info(w).rows, bp_traits(info(w).type).name,
                rows == 1 ? fmt::format("vector of {}", columns)
                          : fmt::format("matrix of {} x {}", columns, rows));
    }
}

void GraphBuilder::check_single(uint32_t op, WeightId matrix) const {
    require(info(matrix).depth == 1, operation_name(op), "{} holds {} matrices, not one",
            name(matrix), info(matrix).depth);
}

const bp_cache_info &GraphBuilder::check_cache(uint32_t op, CacheId cache, uint32_t kind) const {
    const bp_cache_info &stored = graph_.caches.at(cache.index);
    require(stored.kind == kind, operation_name(op), "its cache is of kind {}, not {}", stored.kind,
            kind);
    require(kind != BP_CACHE_LATENT || (stored.head_count == 1 && stored.type == BP_TYPE_F16),
            operation_name(op), "a latent cache has one head of f16");
    return stored;
}

void GraphBuilder::check_norm(uint32_t op, ValueId x, WeightId gain) const {
    check_vector(op, gain, info(gain).columns);
    require(is_multiple(width(x), info(gain).columns), operation_name(op),
            "{} has {} elements, which do not divide a row of {}", name(gain), info(gain).columns,
            width(x));
}

ValueId GraphBuilder::append(uint32_t op, bp_value result, std::initializer_list<ValueId> inputs,
                             std::initializer_list<WeightId> weights) {
    for (const ValueId x : inputs) {
        require(x.index >= graph_.subgraphs.back().first_value, operation_name(op),
                "value {} belongs to another subgraph", x.index);
    }
    const bool has_sampled = !graph_.nodes.empty() && last_node().op == BP_OP_SAMPLE &&
                             last_node().output >= graph_.subgraphs.back().first_value;
    require(!has_sampled, operation_name(op), "it follows sample, which must be the last node");
    bp_node node{.op = op, .output = push(graph_.values, result), .cache = BP_NONE};
    std::ranges::fill(node.inputs, BP_NONE);
    std::ranges::fill(node.weights, BP_NONE);
    std::ranges::transform(inputs, node.inputs, &ValueId::index);
    std::ranges::transform(weights, node.weights, &WeightId::index);
    graph_.nodes.push_back(node);
    return {node.output};
}

} // namespace backplane
