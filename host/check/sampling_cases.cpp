// Checks BP_OP_SAMPLE: each option on logits of each shape, and its place in a queue of steps.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "cases.hpp"
#include "reference_sampling.hpp"

namespace backplane::check {
namespace {

// The logits start out as standard normal numbers.
using Shaper = void (*)(std::span<float> logits, Random &random);

struct LogitShape {
    const char *name;
    Shaper apply;
};

void multiply_logits(std::span<float> logits, float factor, float shift = 0) {
    for (float &logit : logits) {
        logit = logit * factor + shift;
    }
}

// A trained model has a few likely tokens, mostly of low numbers, and a long tail.
void make_peaked(std::span<float> logits, Random &random) {
    multiply_logits(logits, 2);
    for (uint32_t i = 0; i < 12; ++i) {
        logits[random.below(i % 4 == 0 ? logits.size() : logits.size() / 50 + 1)] =
            random.between(12, 18);
    }
}

void make_tied(std::span<float> logits, Random &) {
    for (float &logit : logits) {
        logit = std::round(logit); // some become -0, which is equal to 0
    }
}

void rule_some_out(std::span<float> logits, Random &random) {
    std::fill(logits.begin(), logits.begin() + std::ssize(logits) / 2, -INFINITY);
    for (float &logit : logits.first(logits.size() - 1)) {
        logit = random.below(3) == 0 ? -INFINITY : logit;
    }
}

constexpr LogitShape logit_shapes[] = {
    {"flat", [](std::span<float>, Random &) {}},
    {"peaked", make_peaked},
    {"tied", make_tied},
    {"equal", [](std::span<float> x, Random &) { multiply_logits(x, 0, -3); }},
    {"nearly equal", [](std::span<float> x, Random &) { multiply_logits(x, 0.001F, 20); }},
    {"wide", [](std::span<float> x, Random &) { multiply_logits(x, 40, -300); }},
    {"rising", [](std::span<float> x, Random &) { std::ranges::sort(x); }},
    {"partly -infinity", rule_some_out},
};

// Each filter is here alone and with others. Plugins change their methods at some values of top_k.
constexpr bp_sampling filter_sets[] = {
    {.temperature = 0, .top_k = 40, .top_p = 0.5F, .min_p = 0.5F},
    {.temperature = 1, .top_p = 1},
    {.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F},
    {.temperature = 0.7F, .top_p = 0.95F},
    {.temperature = 1, .top_k = 1, .top_p = 1},
    {.temperature = 1, .top_k = 3000, .top_p = 1},
    {.temperature = 1.5F, .top_p = 1, .min_p = 0.02F},
    {.temperature = 2, .top_k = 64, .top_p = 1},
    {.temperature = 3, .top_k = 65, .top_p = 0.99F},
    {.temperature = 1.2F, .top_k = 20000, .top_p = 0.9F, .min_p = 0.001F},
    {.temperature = 0.01F, .top_p = 1},
    {.temperature = 100, .top_p = 1},
    {.temperature = 5, .top_p = 0.3F},
    {.temperature = 1, .top_p = 0},
    {.temperature = 1, .top_p = 1, .min_p = 1},
    {.temperature = 50, .top_k = 2, .top_p = 1},
    {.temperature = 9, .top_k = 128, .top_p = 1},
    {.temperature = 9, .top_k = 257, .top_p = 1},
    {.temperature = 1, .top_k = UINT32_MAX, .top_p = 0.999F},
    {.temperature = 1e-38F, .top_k = 40, .top_p = 1},
    {.temperature = 1e30F, .top_k = 1000, .top_p = 1},
};

constexpr float largest_draw = 1 - 0x1p-24F;

// A draw near 1 shows where the filters have cut.
float random_draw(Random &random) {
    const uint32_t kind = random.below(8);
    return kind == 0 ? 0 : kind == 1 ? largest_draw : kind == 2 ? 0.99F : random.between(0, 1);
}

// Half of the few, and some of the many, fall on the best logits, where they change the choice.
std::vector<bp_adjustment> random_adjustments(std::span<const float> logits, uint32_t count,
                                              Random &random) {
    const std::vector<double> exact(logits.begin(), logits.end());
    std::vector<uint32_t> tokens =
        best_indices(exact, std::min<size_t>({count / 2, 50, logits.size()}));
    tokens.insert(tokens.end(), {0, static_cast<uint32_t>(logits.size() - 1)});
    while (tokens.size() < count) {
        tokens.push_back(random.below(logits.size()));
    }
    std::ranges::sort(tokens);
    tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());

    std::vector<bp_adjustment> adjustments;
    for (const uint32_t token : tokens) {
        const bp_adjustment kinds[] = {
            {token, 0, 1, 1.5F},
            {token, 0, random.between(0.5F, 2), 0},
            {token, random.between(-8, 8), 1, 0},
            {token, -INFINITY, 1, 0},
            {token, random.between(-8, 8), random.between(0.5F, 2), random.between(-2, 2)}};
        adjustments.push_back(kinds[random.below(std::size(kinds))]);
    }
    return adjustments;
}

// The bits past the last token are set, and must be ignored.
std::vector<uint32_t> mask_of_few(uint32_t width, uint32_t count, Random &random) {
    std::vector<uint32_t> mask((width + 31) / 32);
    mask.back() = width % 32 == 0 ? 0 : UINT32_MAX << width % 32;
    for (uint32_t i = 0; i < count; ++i) {
        const uint32_t token = random.below(width);
        mask[token / 32] |= 1U << token % 32;
    }
    return mask;
}

std::vector<uint32_t> dense_mask(uint32_t width, Random &random) {
    std::vector<uint32_t> mask((width + 31) / 32);
    random.fill(std::as_writable_bytes(std::span(mask)));
    return mask;
}

enum Extras : uint32_t { with_adjustments = 1, with_masks = 2 };

// As `turn` rises, each set of filters meets each kind of adjustments and masks.
Sampling options_for(uint32_t turn, uint32_t extras, std::span<const float> logits,
                     Random &random) {
    const auto width = static_cast<uint32_t>(logits.size());
    Sampling sampling{filter_sets[turn % std::size(filter_sets)]};
    sampling.filters.draw = random_draw(random);
    if (extras & with_adjustments) {
        sampling.adjustments = random_adjustments(logits, turn % 2 == 0 ? 8 : 5000, random);
    }
    if (extras & with_masks) {
        constexpr uint32_t counts[] = {1, 20, 900};
        const uint32_t kind = turn % 5;
        sampling.mask =
            kind < 3 ? mask_of_few(width, counts[kind], random) : dense_mask(width, random);
    }
    return sampling;
}

GraphLimits limits_of_rows(uint32_t rows) {
    return {.max_tokens = rows, .max_selected = rows, .max_sequences = rows};
}

void compile_sampling(Trial &trial, uint32_t width, uint32_t max_rows) {
    GraphBuilder &g = trial.builder();
    g.output(g.sample(g.input(width, BP_ROWS_SELECTED)));
    trial.compile(limits_of_rows(max_rows));
}

// Returns a step in which each of so many sequences has one token.
Step decode_step(Trial &trial, uint32_t rows) {
    std::vector<Sequence> sequences(rows);
    std::vector<Chunk> chunks;
    for (Sequence &sequence : sequences) {
        chunks.push_back({&sequence, 1});
    }
    return trial.step(chunks);
}

// `fill` shapes the logits of a row and returns its options. It gets the number of rows so far.
using RowFiller = std::function<Sampling(uint32_t turn, std::span<float> logits)>;

void run_rows(Trial &trial, uint32_t width, const std::vector<uint32_t> &row_counts,
              const RowFiller &fill) {
    compile_sampling(trial, width, std::ranges::max(row_counts));
    uint32_t turn = 0;
    for (const uint32_t rows : row_counts) {
        Step step = decode_step(trial, rows);
        for (size_t r = 0; r < rows; ++r) {
            step.sampling[r] = fill(turn++, std::span(step.inputs[0]).subspan(r * width, width));
        }
        trial.run(std::move(step));
    }
}

// Rows take turns at the shapes and the filters, whose numbers share no factor.
void check_mixture(Trial &trial, uint32_t width, const std::vector<uint32_t> &row_counts,
                   std::span<const LogitShape> shapes, std::span<const uint32_t> extras) {
    Random &random = trial.random();
    run_rows(trial, width, row_counts, [&](uint32_t turn, std::span<float> logits) {
        shapes[turn % shapes.size()].apply(logits, random);
        return options_for(turn, extras[random.below(extras.size())], logits, random);
    });
}

// Each faulty row lies between two sound ones, which it must not disturb.
void check_no_choice(Trial &trial, uint32_t width) {
    Random &random = trial.random();
    run_rows(trial, width, {1, 1, 1, 1, 28}, [&](uint32_t turn, std::span<float> logits) {
        Sampling sampling = options_for(turn / 2, 0, logits, random);
        const uint32_t token = turn % 3 == 0 ? width - 1 : random.below(width);
        switch (turn % 2 == 0 ? turn / 2 % 5 : UINT32_MAX) {
        case 0:
            logits[token] = std::copysign(NAN, random.sign());
            break;
        case 1:
            sampling.mask = mask_of_few(width, 0, random);
            break;
        case 2:
            std::ranges::fill(logits, -INFINITY);
            break;
        case 3: // the one token that the mask allows is banned
            sampling.mask = mask_of_few(width, 0, random);
            sampling.mask[token / 32] |= 1U << token % 32;
            sampling.adjustments = {{token, -INFINITY, 1, 0}};
            break;
        case 4: // it counts even outside the mask
            logits[token] = NAN;
            sampling.mask.assign((width + 31) / 32, ~(1U << token % 32));
            break;
        }
        return sampling;
    });
}

// With evenly spaced draws, each token's count is within one of its due, apart from the tolerance.
void check_distribution(Trial &trial, const bp_sampling &filters) {
    constexpr uint32_t width = 301;
    constexpr uint32_t rows = 250;
    constexpr uint32_t draws = 4 * rows;
    compile_sampling(trial, width, rows);
    const std::vector<float> logits = trial.random().normal(width, 0, 2);
    Sampling sampling{filters, random_adjustments(logits, 8, trial.random()),
                      dense_mask(width, trial.random())};

    std::vector<double> counts(width);
    for (uint32_t first = 0; first < draws; first += rows) {
        Step step = decode_step(trial, rows);
        for (uint32_t r = 0; r < rows; ++r) {
            std::ranges::copy(logits, &step.inputs[0][size_t{r} * width]);
            sampling.filters.draw = (static_cast<float>(first + r) + 0.5F) / draws;
            step.sampling[r] = sampling;
        }
        const std::vector<float> results = trial.run(std::move(step)).at(0);
        for (size_t r = 0; r < rows; ++r) {
            ++counts.at(static_cast<size_t>(results[4 * r]));
        }
    }
    const std::vector<double> chances =
        probabilities(std::vector<double>(logits.begin(), logits.end()), sampling.view());
    for (uint32_t token = 0; token < width; ++token) {
        if (std::abs(counts[token] - draws * chances[token]) >
            1 + 4 * draws * BP_TOLERANCE_SAMPLE) {
            throw Mismatch(fmt::format("sample: token {} came {} times in {} draws, not {:.1f}",
                                       token, counts[token], draws, draws * chances[token]));
        }
    }
}

void give_random_options(Trial &trial, Step &step, uint32_t width) {
    Random &random = trial.random();
    step.sampling.resize(step.selected.size());
    for (Sampling &sampling : step.sampling) {
        sampling = options_for(random.below(1000), random.below(4), random.normal(width), random);
    }
}

// The outputs are the logits, their top k and the choice, as a model has them.
void check_beside_top_k(Trial &trial) {
    constexpr uint32_t width = 4099;
    GraphBuilder &g = trial.builder();
    const ValueId logits =
        g.matmul(g.select_rows(g.input(64)), trial.matrix(BP_TYPE_F32, 64, width, {.gain = 3}));
    g.output(logits);
    const uint32_t best = g.output(g.top_k(logits, 20));
    const uint32_t choices = g.output(g.sample(logits));
    trial.compile();

    uint32_t turn = 0;
    trial.run_every_size([&](Step &step) {
        const size_t most[] = {40, 0, 1, 3, 9};
        step.selected.resize(std::min(step.selected.size(), most[turn % 5]));
        give_random_options(trial, step, width);
        step.output_rows[best] = turn % 3;
        step.output_rows[choices] = turn % 4 == 3 ? 1 : UINT32_MAX;
        ++turn;
    });
}

// The host learns one step's choice while the next runs, and only then gives that one's options.
void check_running_ahead(Trial &trial) {
    constexpr uint32_t width = 172;
    GraphBuilder &g = trial.builder();
    const ValueId x = g.embed(trial.matrix(BP_TYPE_F32, width, width, {.gain = 20}));
    const ValueId logits = g.select_rows(x);
    g.output(x);
    const uint32_t all = g.output(logits);
    const uint32_t best = g.output(g.top_k(logits, 3)); // its best must not count as the choice
    const uint32_t choices = g.output(g.sample(logits));
    trial.compile();

    Sequence a;
    Sequence b;
    Sequence c;
    trial.submit(trial.step({{&a, 4}, {&b, 2}}));
    for (uint32_t round = 0; round < 12; ++round) {
        Step step = trial.step({{&a, 1}, {&c, 2}, {&b, 1}});
        step.tokens.front() = BP_PREVIOUS_CHOICE(3);
        step.tokens.back() = BP_PREVIOUS_CHOICE(0);
        step.output_rows[best] = round % 2 * 4;
        for (Sampling &sampling : step.sampling) {
            sampling = {{.temperature = 2, .top_p = 0.9F, .draw = trial.random().between(0, 1)},
                        {},
                        dense_mask(width, trial.random())};
        }
        if (round % 4 == 1) { // a choice counts even if nobody reads it
            step.output_rows[all] = step.output_rows[choices] = 0;
            for (Sampling &sampling : step.sampling) {
                sampling.mask = mask_of_few(width, 1, trial.random());
            }
        }
        trial.submit(std::move(step));
        if (round % 3 == 2) { // the options may come before the wait too
            trial.sample();
        }
        trial.wait();
    }
    trial.wait();
}

void check_none_selected(Trial &trial) {
    compile_sampling(trial, 172, 3);
    for (const uint32_t rows : {0, 2, 0, 0, 1}) {
        Step step = decode_step(trial, 3);
        step.selected.resize(rows);
        give_random_options(trial, step, 172);
        trial.run(std::move(step));
    }
}

// The second step has far more options than the first, whose own must last until it has run.
void check_two_sampled_in_flight(Trial &trial) {
    constexpr uint32_t width = 20011;
    compile_sampling(trial, width, 9);
    for (const uint32_t rows : {1, 9, 2, 9, 1}) {
        Step step = decode_step(trial, rows);
        give_random_options(trial, step, width);
        trial.submit(std::move(step));
        trial.sample();
        if (trial.steps_in_flight() == 2) {
            trial.wait();
        }
    }
}

} // namespace

void add_sampling_cases(Cases &cases) {
    static constexpr uint32_t plain[] = {0};
    static constexpr uint32_t any[] = {0, with_adjustments, with_masks,
                                       with_adjustments | with_masks};
    const auto add = [&](const std::string &name, uint32_t width,
                         const std::vector<uint32_t> &row_counts,
                         std::span<const LogitShape> shapes, std::span<const uint32_t> extras) {
        cases.add(fmt::format("sample of {}, {}", width, name),
                  [=](Trial &trial) { check_mixture(trial, width, row_counts, shapes, extras); });
    };
    for (const uint32_t width : {1, 2, 7, 63, 65, 172, 1027}) {
        add("all options", width, {1, 1, 2, 3, 161}, logit_shapes, any);
    }
    for (const LogitShape &shape : logit_shapes) {
        add(fmt::format("{} logits", shape.name), 32003, {1, 1, 1, 2, 16}, {&shape, 1}, plain);
    }
    add("adjustments", 50257, {1, 1, 3, 19}, logit_shapes, std::span(any).subspan(1, 1));
    add("masks", 50257, {1, 1, 3, 19}, logit_shapes, std::span(any).subspan(2, 1));
    add("all options", 151936, {1, 1, 1, 1, 8}, logit_shapes, any);
    for (const LogitShape &shape : std::span(logit_shapes, 3)) {
        add(fmt::format("{} logits", shape.name), 262144, {1, 1, 1, 1, 6}, {&shape, 1}, plain);
    }
    add("all options", 262144, {1, 1, 1, 1, 8}, std::span(logit_shapes, 2), any);
    add("hundreds of rows", 4099, {300, 1, 65}, logit_shapes, any);

    for (const uint32_t width : {7, 20011}) {
        cases.add(fmt::format("sample of {}, NaN or no token left", width),
                  [=](Trial &trial) { check_no_choice(trial, width); });
    }
    for (const size_t set : {1, 2, 3}) {
        const bp_sampling &filters = filter_sets[set];
        cases.add(
            fmt::format("sample distribution, top_k {} and top_p {}", filters.top_k, filters.top_p),
            [=](Trial &trial) { check_distribution(trial, filters); });
    }
    cases.add("sample no selected row", check_none_selected);
    cases.add("sample two steps in flight", check_two_sampled_in_flight);
    cases.add("sample beside top_k", check_beside_top_k);
    cases.add("sample a step ahead, with the previous choice", check_running_ahead);
}

} // namespace backplane::check
