#include "operation_bench.hpp"

#include <algorithm>
#include <set>

#include "backplane/extensions.hpp"
#include "cases.hpp"
#include "specimens.hpp"

namespace backplane::check {
namespace {

constexpr uint32_t bench_context = 2048;
constexpr uint32_t bench_batch = 512;

// A matmul is repeated with other weights until they are too many for a processor's caches.
constexpr uint64_t uncached_bytes = 128 << 20;

constexpr double longest_step_seconds = 3;

// Sampling takes every token through top-p, which is its slowest way.
Timing time_steps(Trial &trial, const Sequence &context, uint32_t tokens, bool is_profiled) {
    Sequence sequence = context;
    Step step = trial.step({{&sequence, tokens}});
    for (Sampling &row : step.sampling) {
        row.filters = {.temperature = 0.8F, .top_p = 0.95F, .draw = 0.5F};
    }
    Timing timing{.tokens = tokens, .seconds = INFINITY, .has_transfers = !is_profiled};
    double spent = 0;
    for (int repeat = 0; repeat < 2 || (repeat < 20 && spent < 0.2); ++repeat) {
        const double whole = trial.time(step);
        double computing = 0;
        for (const bp_span &span : trial.program().spans()) {
            computing += span.kind == BP_SPAN_COMPUTE ? span.duration : 0;
        }
        timing.seconds = std::min(timing.seconds, is_profiled ? computing : whole);
        spent += whole;
    }

    const bp_graph graph = trial.graph().view();
    const bp_span work =
        plugin::PhaseMeter(graph, plugin::fuse(graph).back()).span(LentStep(step).view());
    timing.seconds /= graph.outputs.count;
    timing.bytes = static_cast<double>(work.bytes);
    timing.operations = static_cast<double>(work.operations);
    return timing;
}

} // namespace

std::vector<Workload> all_workloads() {
    std::vector<Workload> workloads;
    for (const uint32_t op : all_operations()) {
        if (op != BP_OP_MATMUL) {
            workloads.push_back({std::string(operation_name(op)), op, BP_NONE});
            continue;
        }
        for (const bp_type type : weight_types) {
            workloads.push_back({"matmul " + type_name(type), op, type});
        }
    }
    return workloads;
}

std::vector<Timing> time_workload(const Device &device, uint32_t threads,
                                  const Workload &workload) {
    const SpecimenShape shape = {.type = workload.type,
                                 .width = 4096,
                                 .matrix_rows = 14336,
                                 .vocabulary = workload.op == BP_OP_EMBED ? 8192U : 128256U,
                                 .head_size = 128,
                                 .heads = 32,
                                 .cache_heads = 8,
                                 .experts = 32,
                                 .expert_rows = 768};
    if (workload.op == BP_OP_MATMUL && !supports_type(device, workload.op, workload.type)) {
        return {};
    }
    Trial trial(device, threads, workload.name);
    const uint64_t copies =
        workload.op != BP_OP_MATMUL
            ? 1
            : 1 + uncached_bytes / (bp_row_bytes(shape.type, shape.width) * shape.matrix_rows);
    for (uint64_t i = 0; i < copies; ++i) {
        add_specimen(trial, workload.op, shape);
    }
    try {
        trial.compile({.max_tokens = bench_batch,
                       .max_selected = bench_batch,
                       .max_pages = (bench_context + bench_batch) / BP_PAGE_TOKENS,
                       .page_table_count = 2});
    } catch (const Unsupported &) {
        return {};
    }
    const bool is_profiled = trial.program().start_profile();

    Sequence context;
    const bool reads_context = workload.op == BP_OP_ATTENTION ||
                               workload.op == BP_OP_LATENT_ATTENTION ||
                               workload.op == BP_OP_CHOOSE_BLOCKS;
    const uint32_t batch = trial.fitting(bench_batch);
    while (reads_context && context.length + batch <= bench_context) {
        trial.time(trial.step({{&context, batch}}));
    }
    std::vector<Timing> timings;
    for (const uint32_t tokens : std::set{1U, trial.fitting(32), batch}) {
        if (!timings.empty() &&
            timings.back().seconds * tokens / timings.back().tokens > longest_step_seconds) {
            break;
        }
        timings.push_back(time_steps(trial, context, tokens, is_profiled));
    }
    return timings;
}

} // namespace backplane::check
