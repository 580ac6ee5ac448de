#include "offload_claims.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backplane/helpers.h"
#include "judge.hpp"
#include "random_data.hpp"
#include "session.hpp"

namespace backplane::check {
namespace {

constexpr uint32_t offloaded_stacks = 5; // more than a device should hold at once
constexpr uint32_t offloaded_experts = 5;
constexpr uint32_t offloaded_slots = 2;
constexpr uint32_t offloaded_rows = 70;
constexpr uint32_t offloaded_tokens = 3;

// Some stacks of experts with biases, of which a token chooses one. The routing is an input.
struct OffloadedModel {
    explicit OffloadedModel(bp_type type) {
        Random random("offloading");
        const uint32_t block = bp_traits(type).block_length;
        const uint32_t columns = (288 + block - 1) / block * block;
        GraphBuilder g({.max_tokens = offloaded_tokens});
        const ValueId routing = g.route_experts(g.input(offloaded_experts), {.count = 1});
        const auto add = [&](const bp_weight_info &info, float gain) {
            bytes.push_back(random.matrix(info, Quants::random, gain));
            return g.weight("offloaded experts", info);
        };
        for (uint32_t stack = 0; stack < offloaded_stacks; ++stack) {
            const WeightId experts =
                add({type, columns, offloaded_rows, offloaded_experts}, stack == 1 ? 100 : 1);
            const WeightId biases = add({BP_TYPE_F32, offloaded_rows, offloaded_experts, 1}, 1);
            g.output(g.expert_matmul(g.input(columns), routing, experts, biases));
        }
        graph = g.finish();
        graph.nodes.erase(graph.nodes.begin());
        graph.inputs[0] = routing.index;
        rows = random.normal(size_t{columns} * offloaded_tokens);
    }

    std::vector<Weight> load(const Session &session, const Graph &described) const {
        std::vector<Weight> weights;
        weights.reserve(bytes.size());
        for (size_t i = 0; i < bytes.size(); ++i) {
            const auto read = [all = std::span(bytes[i])](uint64_t at, std::span<std::byte> to) {
                std::ranges::copy(all.subspan(at, to.size()), to.begin());
            };
            weights.emplace_back(session, described.weights[i],
                                 WeightSource{graph.weight_names[i], read});
        }
        return weights;
    }

    // Token t chooses the matrix `chosen[t]`.
    std::vector<float> run(Program &program, const std::vector<uint32_t> &chosen) const {
        std::vector<float> routing;
        for (const uint32_t matrix : chosen) {
            routing.insert(routing.end(), {static_cast<float>(matrix), 1});
        }
        const auto tokens = static_cast<uint32_t>(chosen.size());
        std::vector<float> results(size_t{offloaded_stacks} * tokens * offloaded_rows);
        std::vector<const float *> inputs(1 + offloaded_stacks, rows.data());
        inputs[0] = routing.data();
        std::vector<float *> outputs(offloaded_stacks);
        for (size_t stack = 0; stack < offloaded_stacks; ++stack) {
            outputs[stack] = &results[stack * tokens * offloaded_rows];
        }
        const std::vector<uint32_t> output_rows(offloaded_stacks, tokens);
        const int32_t ids[offloaded_tokens] = {};
        const uint32_t zeros[offloaded_tokens] = {};
        const uint32_t positions[offloaded_tokens] = {0, 1, 2};
        program.submit({.struct_size = sizeof(bp_step),
                        .token_count = tokens,
                        .sequence_count = 1,
                        .page_stride = 1,
                        .tokens = ids,
                        .positions = positions,
                        .sequences = zeros,
                        .page_tables = zeros,
                        .inputs = inputs.data(),
                        .output_rows = output_rows.data(),
                        .outputs = outputs.data()});
        program.wait();
        return results;
    }

    Graph graph;
    std::vector<std::vector<std::byte>> bytes; // by weight
    std::vector<float> rows;
};

Program compile_with(const Session &session, const Graph &graph,
                     const std::vector<Weight> &weights) {
    std::vector<bp_weight *> handles(weights.size());
    std::ranges::transform(weights, handles.begin(), &Weight::handle);
    return {session, graph.view(), handles, {}};
}

// A device may take other kernels for fewer experts, so each row has a matmul's tolerance.
void require_alike(const OffloadedModel &model, const std::vector<float> &actual,
                   const std::vector<float> &expected, const char *what) {
    const double allowed = tolerance(model.graph, model.graph.outputs[0]);
    for (size_t first = 0; first < expected.size(); first += offloaded_rows) {
        double errors = 0;
        double squares = 0;
        for (size_t i = first; i < first + offloaded_rows; ++i) {
            errors += std::pow(actual[i] - expected[i], 2);
            squares += std::pow(expected[i], 2);
        }
        require(errors <= allowed * allowed * squares,
                "{} of {} differ from resident ones by {:.2g}", what,
                bp_traits(model.graph.weights[0].type).name, std::sqrt(errors / squares));
    }
}

// The host leaves a slot alone from the call that fills it until the next.
void check_slots(const OffloadedModel &model, const Session &session,
                 const std::vector<Weight> &streamed, Program &resident) {
    Graph graph = model.graph;
    std::vector<Weight> slots;
    slots.reserve(streamed.size());
    for (size_t i = 0; i < streamed.size(); ++i) {
        bp_weight_info &info = graph.weights[i];
        (info.depth > 1 ? info.depth : info.rows) = offloaded_slots;
        slots.emplace_back(session, streamed[i], offloaded_slots);
    }
    Program program = compile_with(session, graph, slots);
    const auto fill = [&](uint32_t slot, uint32_t expert) {
        std::vector<bp_slot_fill> fills(slots.size());
        std::ranges::transform(slots, fills.begin(), [&](const Weight &weight) {
            return bp_slot_fill{weight.handle(), slot, expert};
        });
        session.fill_slots(fills);
    };
    const auto compare = [&](const std::vector<uint32_t> &chosen_slots,
                             const std::vector<uint32_t> &experts) {
        require_alike(model, model.run(program, chosen_slots), model.run(resident, experts),
                      "cached experts");
    };
    fill(1, 4);
    fill(0, 1);
    compare({1}, {4});
    fill(1, 2);
    compare({0}, {1});
    session.fill_slots({});
    compare({1, 0, 1}, {2, 1, 2});
}

} // namespace

bool check_offloading(const Device &device, uint32_t threads, bp_type type, const Device *lender) {
    const OffloadedModel model(type);
    if (!device.supports(model.graph.view(), model.graph.nodes[0])) {
        return false;
    }
    if (lender && !lender->supports(model.graph.view(), model.graph.nodes[0])) {
        lender = nullptr;
    }
    std::optional<Session> lenders_session;
    std::vector<Weight> lent;
    if (lender) {
        lent = model.load(lenders_session.emplace(*lender, threads), model.graph);
        compile_with(*lenders_session, model.graph, lent);
    }

    const Session session(device, threads);
    const std::vector<Weight> held = model.load(session, model.graph);
    Program resident = compile_with(session, model.graph, held);

    Graph graph = model.graph;
    for (bp_weight_info &info : graph.weights) {
        info.hints = info.depth > 1 ? uint32_t{BP_WEIGHT_STREAM} : 0;
    }
    std::vector<Weight> streamed = model.load(session, graph);
    bool has_borrowed = lender != nullptr;
    for (size_t i = 0; lender && i < streamed.size(); i += 2) {
        has_borrowed &= streamed[i].borrow(device, lent[i], *lender);
    }
    Program streaming = compile_with(session, graph, streamed);
    for (const std::vector<uint32_t> &chosen : {std::vector{4U, 0U, 2U}, {3U, 1U}}) {
        require_alike(model, model.run(streaming, chosen), model.run(resident, chosen),
                      "streamed experts");
    }

    if (can_cache_experts(device)) {
        try {
            check_slots(model, session, streamed, resident);
        } catch (const DeviceError &error) {
            if (error.status() != BP_UNSUPPORTED) {
                throw;
            }
        }
    }
    return has_borrowed;
}

} // namespace backplane::check
