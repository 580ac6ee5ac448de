#include "stage.hpp"

#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "backplane/helpers.h"
#include "layer_split.hpp"
#include "machine_share.hpp"
#include "step_message.hpp"

namespace backplane::cluster {
namespace {

// A prompt of n batches keeps each of s stages busy for n of n + s - 1 turns. These are the least
// sizes at which the devices are still near their best.
constexpr uint32_t cpu_batch = 64;
constexpr uint32_t gpu_batch = 512;

// Where the rank would put its layers first.
Json describe_memory(const std::vector<Device> &devices, const EngineOptions &options) {
    const bool uses_gpus = devices.size() > 1 && options.gpu_layers != 0U;
    uint64_t bytes = 0;
    for (const Device &device : devices) {
        bytes += device.is_cpu() != uses_gpus ? device.info.memory_free : 0;
    }
    return {{"free", bytes}, {"gpus", uses_gpus}};
}

void adopt_first_ranks(const World &world, EngineOptions &options) {
    const auto adopt = [&]<class Field>(Field &field) {
        field = world.broadcast(field).template get<Field>();
    };
    adopt(options.context);
    adopt(options.batch);
    adopt(options.sequences);
    adopt(options.wanted_sequences);
    adopt(options.predictions);
    adopt(options.shares_cache);
    adopt(options.cache_tokens);
    adopt(options.split);
}

uint32_t least(const std::vector<Json> &answers, const char *key) {
    uint32_t result = UINT32_MAX;
    for (const Json &answer : answers) {
        result = std::min(result, answer[key].get<uint32_t>());
    }
    return result;
}

} // namespace

Stage::Stage(const World &world, const ModelGraph &model, std::vector<Device> devices,
             EngineOptions options)
    : world_(world) {

    adopt_first_ranks(world, options);
    options.samples_on_device = false; // only rank 0 knows how a request samples
    const auto [claims, own] = world.among_neighbours(hardware_names(devices));
    devices = own_devices(devices, claims, own);

    std::vector<uint64_t> free_bytes;
    bool all_have_gpus = true;
    for (const Json &memory : world.exchange(describe_memory(devices, options))) {
        free_bytes.push_back(memory["free"]);
        all_have_gpus = all_have_gpus && memory["gpus"];
    }
    if (options.batch == 0 && world.size() > 1) {
        options.batch = std::max(all_have_gpus ? gpu_batch : cpu_batch, options.sequences);
    }

    std::vector<uint32_t> bounds;
    world.agree([&] {
        bounds = split_layers(model, options.split.empty() ? shares_by_memory(model, free_bytes)
                                                           : std::exchange(options.split, {}));
        slice_ = slice_model(model, bounds[world.rank()], bounds[world.rank() + 1]);
        return Json();
    });
    load(devices, options);

    std::vector<std::string> lines;
    const std::vector<Json> loaded =
        world.exchange({{"ids", pipeline_->device_ids()}, {"summary", pipeline_->summary()}});
    for (int rank = 0; rank < world.size(); ++rank) {
        for (const Json &id : loaded[rank]["ids"]) {
            device_ids_.push_back(fmt::format("{}@{}", id.get<std::string>(), rank));
        }
        lines.push_back(fmt::format("{}, from layer {}: {}", world.name(rank), bounds[rank],
                                    loaded[rank]["summary"].get<std::string>()));
    }
    summary_ = fmt::to_string(fmt::join(lines, "\n"));
}

// Every rank must hold the same pages, so all take the least that any has room for.
void Stage::load(const std::vector<Device> &devices, EngineOptions options) {
    Placement placement;
    const std::vector<Json> sizes = world_.agree([&] {
        placement = place(slice_.model, devices, options);
        return Json{{"context", placement.context},
                    {"cache", placement.cache_tokens},
                    {"sequences", placement.graph.limits.max_sequences}};
    });
    options.context = least(sizes, "context");
    options.cache_tokens = least(sizes, "cache");
    options.sequences = least(sizes, "sequences");
    world_.agree([&] {
        if (std::exchange(options.wanted_sequences, 0) != 0 ||
            options.context != placement.context ||
            options.cache_tokens != placement.cache_tokens) {
            placement = place(slice_.model, devices, options);
        }
        pipeline_ = std::make_unique<Pipeline>(std::move(placement), slice_.model.sources, devices,
                                               options.threads);
        return Json();
    });
}

std::vector<WeightSource> Stage::weight_sources() const {
    std::vector<WeightSource> sources;
    std::set<uint32_t> seen;
    for (const bp_node &node : slice_.model.graph.nodes) {
        for (const uint32_t weight : node.weights) {
            if (weight != BP_NONE && seen.insert(weight).second) {
                sources.push_back(slice_.model.sources[weight]);
            }
        }
    }
    return sources;
}

std::span<float> Stage::buffer(uint32_t value, uint32_t rows) {
    std::vector<float> &numbers = buffers_[value];
    numbers.resize(size_t{rows} * slice_.model.graph.values[value].width);
    return numbers;
}

void Stage::run(std::span<const uint32_t> words) {
    const Graph &graph = slice_.model.graph;
    auto [subgraph, step, copies] = unpack_step(slice_.model, words);
    for (const uint32_t value : graph.values_in(subgraph, slice_.arriving)) {
        Receipt(world_.rank() - 1, buffer(value, bp_row_count(&graph.values[value], &step))).wait();
    }

    std::vector<const float *> inputs;
    std::vector<float *> outputs;
    std::vector<uint32_t> output_rows;
    for (const uint32_t value : graph.values_in(subgraph, graph.inputs)) {
        inputs.push_back(buffers_[value].data());
    }
    for (const uint32_t value : graph.values_in(subgraph, graph.outputs)) {
        const uint32_t rows = is_last() ? step.output_rows[outputs.size()]
                                        : bp_row_count(&graph.values[value], &step);
        outputs.push_back(buffer(value, rows).data());
        output_rows.push_back(rows);
    }
    step.inputs = inputs.data();
    step.outputs = outputs.data();
    step.output_rows = output_rows.data();

    for (const auto &[group, from, to] : copies) {
        pipeline_->copy_page(group, from, to);
    }
    pipeline_->submit(subgraph, step);
    pipeline_->wait();

    const int next = (world_.rank() + 1) % world_.size();
    if (!is_last()) {
        world_.send(next, words);
    }
    for (const uint32_t value : graph.values_in(subgraph, slice_.leaving)) {
        world_.send(next, buffers_[value]);
    }
}

void Stage::follow() {
    const int previous = world_.rank() - 1;
    for (auto words = world_.receive_words(previous); !words.empty();
         words = world_.receive_words(previous)) {
        run(words);
    }
    stop();
}

void Stage::stop() const {
    if (!is_last()) {
        world_.send(world_.rank() + 1, std::span<const uint32_t>());
    }
}

} // namespace backplane::cluster
