// Matmuls of every weight type, and the ways in which a weight can reach a plugin.
#include <algorithm>
#include <optional>

#include <fmt/core.h>

#include "cases.hpp"

namespace backplane::check {
namespace {

using Mapping = MatrixOptions::Mapping;

struct Shape {
    uint32_t columns;
    uint32_t rows;
};

// The last has rows that are long enough to be judged one by one, and serves the other cases.
std::vector<Shape> awkward_shapes(bp_type type) {
    if (!is_quantized(type)) {
        return {{7, 3}, {515, 1}, {64, 172}, {256, 64}, {172, 37}};
    }
    const uint32_t block = bp_traits(type).block_length;
    if (block == 32) {
        return {{32, 3}, {544, 1}, {64, 172}, {256, 64}, {160, 37}};
    }
    return {{block, 3}, {5 * block, 1}, {block, 172}, {2 * block, 64}, {3 * block, 37}};
}

void compile_matmul(Trial &trial, bp_type type, Shape shape, MatrixOptions options = {},
                    const GraphLimits &limits = Trial::default_limits) {
    GraphBuilder &g = trial.builder();
    g.output(
        g.matmul(g.input(shape.columns), trial.matrix(type, shape.columns, shape.rows, options)));
    trial.compile(limits);
}

void check_bias(Trial &trial, bp_type type, Shape shape) {
    GraphBuilder &g = trial.builder();
    const WeightId matrix = trial.matrix(type, shape.columns, shape.rows);
    g.output(g.matmul(g.input(shape.columns), matrix, trial.bias(shape.rows)));
    trial.compile();
    trial.run_every_size();
}

// Rows of zeros have no scale to quantize by, and no row's scale suits its neighbours.
void check_uneven_rows(Trial &trial, bp_type type, Shape shape) {
    compile_matmul(trial, type, shape);
    trial.run_every_size([&](Step &step) {
        constexpr float sizes[] = {100, 0, 0.02F, 1};
        for (size_t i = 0; i < step.inputs[0].size(); ++i) {
            step.inputs[0][i] *= sizes[i / shape.columns % std::size(sizes)];
        }
    });
}

// Each block of the input has one value, so all its quants are the largest too. Sums of 16 bits
// overflow on that.
void check_extreme_quants(Trial &trial, bp_type type) {
    compile_matmul(trial, type, {1024, 40}, {.quants = Quants::extreme});
    trial.run_every_size([&](Step &step) {
        const size_t block = bp_traits(type).block_length;
        for (size_t i = 0; i < step.inputs[0].size(); i += block) {
            std::fill_n(&step.inputs[0][i], block, trial.random().sign());
        }
    });
}

// The matrix is large enough to be split among threads, tiles and workgroups in every direction.
void check_large(Trial &trial, bp_type type, Shape shape, uint32_t max_tokens) {
    compile_matmul(trial, type, shape, {},
                   {.max_tokens = max_tokens, .max_selected = 1, .max_pages = 8});
    Sequence sequence;
    for (const uint32_t token_count : {max_tokens, 1U, 4U}) {
        trial.run(trial.step({{&sequence, token_count}}));
    }
}

void check_tied_embedding(Trial &trial, bp_type type, Shape shape) {
    GraphBuilder &g = trial.builder();
    const WeightId table = trial.matrix(type, shape.columns, shape.rows);
    g.output(g.embed(table));
    g.output(g.matmul(g.input(shape.columns), table));
    trial.compile();
    trial.run_every_size();
}

void check_embedding_by_input(Trial &trial, bp_type type, Shape shape) {
    GraphBuilder &g = trial.builder();
    g.output(g.embed_rows(trial.matrix(type, shape.columns, shape.rows), g.input(1)));
    trial.compile();
    trial.run_every_size([&](Step &step) {
        std::ranges::generate(step.inputs[0], [&] { return trial.random().below(shape.rows); });
    });
}

// By the time that the second program is compiled, the weight may have been repacked or merged
// with its neighbour for the first.
void check_two_programs(Trial &trial, bp_type type, Shape shape, bool second_embeds) {
    GraphBuilder &g = trial.builder();
    const WeightId shared =
        trial.matrix(type, shape.columns, shape.rows, {.mapping = Mapping::none});
    const ValueId x = g.input(shape.columns);
    g.output(g.matmul(x, trial.matrix(type, shape.columns, 48)));
    g.output(g.matmul(x, shared));
    const size_t first = trial.compile();
    Sequence sequence;
    trial.run(trial.step({{&sequence, 9}}));

    g.output(second_embeds ? g.embed(shared) : g.matmul(g.input(shape.columns), shared));
    const size_t second = trial.compile();
    for (const uint32_t token_count : {1, 33}) {
        for (const size_t program : {second, first}) {
            trial.use(program);
            trial.run(trial.step({{&sequence, token_count}}));
        }
    }
}

// A feed-forward network with a bias and a residual, in steps that are large enough for tensor
// cores.
void check_fp8_activations(Trial &trial, bp_type type, uint32_t hints) {
    const uint32_t width = 3 * 128 + (type == BP_TYPE_FP8_32 ? 32 : 0);
    constexpr uint32_t hidden = 640;
    GraphBuilder &g = trial.builder();
    const auto matrix = [&](uint32_t columns, uint32_t rows) {
        return trial.matrix(type, columns, rows, {.hints = hints});
    };
    const ValueId x = g.input(width);
    const ValueId h = g.rms_norm(x, trial.gain(width), 1e-5F);
    const ValueId gate = g.matmul(h, matrix(width, hidden));
    const ValueId up = g.matmul(h, matrix(width, hidden));
    const ValueId y =
        g.add(x, g.matmul(g.gated_activation(gate, up, BP_ACTIVATION_SILU), matrix(hidden, width)));
    g.output(y);
    const WeightId last = matrix(width, 70);
    g.output(g.matmul(x, last, trial.bias(70)));
    trial.compile({.max_tokens = 420, .max_selected = 1, .max_pages = 16});
    Sequence sequence;
    for (const uint32_t token_count : {420U, 1U, 65U, 9U}) {
        trial.run(trial.step({{&sequence, token_count}}));
    }
}

// Products with the low-rank updates of adapters, in the forms that the host gives them. Some
// matrices have none, one update is zero, and masks switch whole rows off.
void check_updates(Trial &trial, bp_type type, uint32_t rank, bool is_masked) {
    constexpr uint32_t width = 256;
    constexpr uint32_t hidden = 768;
    GraphBuilder &g = trial.builder();
    const std::optional<ValueId> mask = is_masked ? std::optional(g.input(rank)) : std::nullopt;
    const auto reduce = [&](ValueId in, uint32_t columns) {
        const ValueId reduced = g.matmul(in, trial.matrix(BP_TYPE_F16, columns, rank));
        return mask ? g.multiply(reduced, *mask) : reduced;
    };

    // Each update uses its own part of the rank, as those do that share their first matrix.
    const std::pair<uint32_t, uint32_t> parts[] = {{12, 24}, {24, rank}, {0, rank}, {0, 4}};
    size_t count = 0;
    const auto update = [&](ValueId sum, ValueId reduced, uint32_t rows, float gain) {
        const MatrixOptions options{.gain = gain, .filled = parts[count++ % std::size(parts)]};
        return g.add(sum, g.matmul(reduced, trial.matrix(BP_TYPE_F16, rank, rows, options)));
    };
    const auto product = [&](ValueId in, uint32_t columns, uint32_t rows) {
        return g.matmul(in, trial.matrix(type, columns, rows));
    };

    const ValueId x = g.input(width);
    const ValueId h = g.rms_norm(x, trial.gain(width), 1e-5F);
    const ValueId reduced = reduce(h, width);
    const ValueId gate = update(product(h, width, hidden), reduced, hidden, 1);
    const ValueId up = update(product(h, width, hidden), reduced, hidden, 50);
    const ValueId inner = g.gated_activation(gate, up, BP_ACTIVATION_SILU);
    const ValueId sum = g.add(x, product(inner, hidden, width));
    g.output(update(sum, reduce(inner, hidden), width, 1));

    const ValueId y = g.input(width);
    const ValueId shared = reduce(y, width);
    g.output(product(y, width, 48));
    for (const float gain : {1.0F, 0.0F, 0.5F, 4.0F}) {
        g.output(update(product(y, width, 70), shared, 70, gain));
    }
    trial.compile();
    trial.run_every_size([&](Step &step) {
        for (size_t i = rank; is_masked && i < step.inputs[0].size(); ++i) {
            step.inputs[0][i] *= i / rank % 3 == 0 ? 0 : 1;
        }
    });
}

void add_type_cases(Cases &cases, bp_type type) {
    const auto add = [&](const std::string &what, const std::function<void(Trial &)> &check) {
        cases.add(fmt::format("matmul {} {}", type_name(type), what), check);
    };
    const auto add_plain = [&](const std::string &what, Shape shape, MatrixOptions options) {
        add(what, [=](Trial &trial) {
            compile_matmul(trial, type, shape, options);
            trial.run_every_size();
        });
    };

    for (const Shape shape : awkward_shapes(type)) {
        add_plain(fmt::format("{} x {}", shape.columns, shape.rows), shape, {});
    }

    const Shape shape = awkward_shapes(type).back();
    constexpr uint32_t in_place = BP_WEIGHT_KEEP_IN_PLACE;
    add_plain("not mapped", shape, {.mapping = Mapping::none});
    add_plain("misaligned", shape, {.mapping = Mapping::misaligned});
    add_plain("unknown hint", shape, {.hints = 1U << 31});
    add_plain("in place", shape, {.hints = in_place});
    add_plain("in place, misaligned", shape, {.mapping = Mapping::misaligned, .hints = in_place});
    add_plain("in place, not mapped", shape, {.mapping = Mapping::none, .hints = in_place});

    add("with bias", [=](Trial &trial) { check_bias(trial, type, shape); });
    add("uneven rows", [=](Trial &trial) { check_uneven_rows(trial, type, shape); });
    add("tied to embed", [=](Trial &trial) { check_tied_embedding(trial, type, shape); });
    add("in two programs", [=](Trial &trial) { check_two_programs(trial, type, shape, false); });
    add("then embed in another program",
        [=](Trial &trial) { check_two_programs(trial, type, shape, true); });
    if (is_quantized(type)) {
        add("extreme quants", [=](Trial &trial) { check_extreme_quants(trial, type); });
    }

    if (formats::format_of(type).scaling == formats::Scaling::kSingle) {
        constexpr uint32_t made_for = BP_WEIGHT_FP8_ACTIVATIONS;
        add("for FP8 activations",
            [=](Trial &trial) { check_fp8_activations(trial, type, made_for); });
        add("for FP8 activations, with row scales", [=](Trial &trial) {
            check_fp8_activations(trial, type, made_for | BP_WEIGHT_ROW_SCALES);
        });
    }

    if (type == BP_TYPE_F16 || type == BP_TYPE_Q4_K || type == BP_TYPE_Q5_0) {
        cases.add(fmt::format("embed {} by an input", type_name(type)),
                  [=](Trial &trial) { check_embedding_by_input(trial, type, shape); });
        add("with updates", [=](Trial &trial) { check_updates(trial, type, 48, false); });
        add("with masked updates", [=](Trial &trial) { check_updates(trial, type, 144, true); });
    }

    // The reference is slow, so only the commonest types get the largest shape.
    if (type == BP_TYPE_F16 || type == BP_TYPE_Q8_0 || type == BP_TYPE_Q4_K) {
        add("large 4096 x 1030",
            [=](Trial &trial) { check_large(trial, type, {4096, 1030}, 300); });
        add("long rows with bias", [=](Trial &trial) { check_bias(trial, type, {2048, 70}); });
    } else {
        add("large 4352 x 270", [=](Trial &trial) { check_large(trial, type, {4352, 270}, 140); });
    }
}

} // namespace

void add_matmul_cases(Cases &cases) {
    for (const bp_type type : weight_types) {
        add_type_cases(cases, type);
    }
}

} // namespace backplane::check
