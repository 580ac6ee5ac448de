// Checks what a step may ask of any program: some rows, no rows, and a place in a queue.
#include <fmt/core.h>

#include "cases.hpp"
#include "specimens.hpp"

namespace backplane::check {
namespace {

constexpr uint32_t width = 64;

// Outputs: the hidden rows of all tokens, then the logits and the top k of the selected ones.
void compile_head(Trial &trial) {
    GraphBuilder &g = trial.builder();
    const ValueId hidden = g.rms_norm(g.input(width), trial.gain(width), 1e-5F);
    const ValueId logits = g.matmul(g.select_rows(hidden), trial.matrix(BP_TYPE_F32, width, 301));
    g.output(hidden);
    g.output(logits);
    g.output(g.top_k(logits, 5));
    trial.compile();
}

// A plugin that does nothing else can still be checked on these.
void compile_matmuls(Trial &trial, uint32_t rows = BP_ROWS_TOKENS) {
    GraphBuilder &g = trial.builder();
    const ValueId hidden = g.matmul(g.input(width, rows), trial.matrix(BP_TYPE_F32, width, 172));
    g.output(g.matmul(g.matmul(hidden, trial.matrix(BP_TYPE_F32, 172, width)),
                      trial.matrix(BP_TYPE_F32, width, 40)));
    g.output(hidden);
    trial.compile();
}

void run_with_some_rows_wanted(Trial &trial) {
    for (int round = 0; round < 3; ++round) {
        trial.run_every_size([&](Step &step) {
            for (uint32_t &rows : step.output_rows) {
                rows = trial.random().below(2) * trial.random().below(step.tokens.size() + 1);
            }
        });
    }
}

void run_with_few_rows_selected(Trial &trial) {
    for (const size_t most : {0, 1, 3}) {
        trial.run_every_size(
            [&](Step &step) { step.selected.resize(std::min(most, step.selected.size())); });
    }
}

void run_two_in_flight(Trial &trial) {
    Sequence sequence;
    trial.submit(trial.step({{&sequence, 70}}));
    for (const uint32_t token_count : {1, 1, 33, 2, 133, 1}) {
        trial.submit(trial.step({{&sequence, token_count}}));
        trial.wait();
    }
    trial.wait();
}

void check_destroyed_in_flight(Trial &trial) {
    compile_matmuls(trial);
    Sequence sequence;
    trial.run(trial.step({{&sequence, 3}}));
    trial.submit(trial.step({{&sequence, 133}}));
    trial.submit(trial.step({{&sequence, 1}}));
}

// Each token chooses the largest element of its own embedding, which leaves no near ties.
void check_previous_choice(Trial &trial) {
    GraphBuilder &g = trial.builder();
    const ValueId x = g.embed(trial.matrix(BP_TYPE_F32, 172, 172));
    g.output(x);
    g.output(g.top_k(g.scale(x, -1), 1)); // not the last, so it must not count
    const uint32_t choices = g.output(g.top_k(g.select_rows(x), 3));
    trial.compile();

    Sequence a;
    Sequence b;
    Sequence c;
    trial.submit(trial.step({{&a, 4}, {&b, 2}}));
    for (uint32_t round = 0; round < 6; ++round) {
        Step step = trial.step({{&a, 1}, {&c, 2}, {&b, 1}});
        step.tokens.front() = BP_PREVIOUS_CHOICE(3);
        step.tokens.back() = BP_PREVIOUS_CHOICE(0);
        step.output_rows[choices] = round % 2 * 4; // a choice counts even if nobody reads it
        trial.submit(step);
        trial.wait();
    }
    trial.wait();
}

// This needs no operation but the two that make and use the choice.
void check_choice_of_all_tokens(Trial &trial) {
    GraphBuilder &g = trial.builder();
    add_specimen(trial, BP_OP_EMBED);
    g.output(g.top_k(g.input(SpecimenShape().vocabulary), 2));
    trial.compile();

    Sequence sequence;
    trial.submit(trial.step({{&sequence, 3}}));
    for (uint32_t round = 0; round < 4; ++round) {
        Step step = trial.step({{&sequence, 3}});
        step.tokens[round % 3] = BP_PREVIOUS_CHOICE(2 - round % 2);
        trial.submit(step);
        trial.wait();
    }
    trial.wait();
}

void check_every_kind_of_step(Trial &trial, uint32_t op) {
    add_specimen(trial, op, {.rows_kind = BP_ROWS_SELECTED});
    trial.compile();
    run_with_some_rows_wanted(trial);
    run_with_few_rows_selected(trial);
    run_two_in_flight(trial);
}

// The programs of a session share its scratch memory, and the later one needs more of it.
void check_programs_in_flight(Trial &trial) {
    std::vector<size_t> programs;
    for (const uint32_t row_width : {64, 512}) {
        for (const uint32_t op :
             {BP_OP_EMBED, BP_OP_MATMUL, BP_OP_RMS_NORM, BP_OP_ADD, BP_OP_ROPE}) {
            add_specimen(trial, op, {.width = row_width});
        }
        programs.push_back(trial.compile(Trial::default_limits, Trial::Declined::dropped));
    }
    Sequence sequence;
    for (const uint32_t token_count : {70, 1, 5}) {
        for (const size_t program : programs) {
            trial.use(program);
            trial.submit(trial.step({{&sequence, token_count}}));
        }
        for (const size_t program : programs) {
            trial.use(program);
            trial.wait();
        }
    }
}

} // namespace

void add_step_cases(Cases &cases) {
    cases.add("step wants some rows of matmuls", [](Trial &trial) {
        compile_matmuls(trial);
        run_with_some_rows_wanted(trial);
    });
    cases.add("step wants some rows of logits", [](Trial &trial) {
        compile_head(trial);
        run_with_some_rows_wanted(trial);
    });
    cases.add("step selects few rows or none", [](Trial &trial) {
        compile_head(trial);
        run_with_few_rows_selected(trial);
    });
    cases.add("step supplies selected rows", [](Trial &trial) {
        compile_matmuls(trial, BP_ROWS_SELECTED);
        run_with_few_rows_selected(trial);
    });
    cases.add("step two in flight", [](Trial &trial) {
        compile_matmuls(trial);
        run_two_in_flight(trial);
    });
    for (const uint32_t op : all_operations()) {
        cases.add(fmt::format("{} in every kind of step", operation_name(op)),
                  [=](Trial &trial) { check_every_kind_of_step(trial, op); });
    }
    cases.add("step of several programs in flight", check_programs_in_flight);
    cases.add("step in flight when its program is destroyed", check_destroyed_in_flight);
    cases.add("step names the previous choice", check_previous_choice);
    cases.add("step names the previous choice of all tokens", check_choice_of_all_tokens);
}

} // namespace backplane::check
