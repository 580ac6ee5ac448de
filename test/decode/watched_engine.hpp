// An engine whose steps a test can watch.
#pragma once

#include "engine.hpp"
#include "pipeline.hpp"

namespace backplane::test {

// With several stages it computes each step at once, but lets as many be in flight as a chain of
// processes would.
class WatchedPipeline : public Executor {
public:
    struct Step {
        uint32_t tokens;
        uint32_t sequences;
        uint32_t selected;
        uint32_t logit_rows;
        uint32_t ranked_rows;
    };

    WatchedPipeline(const ModelGraph &model, const std::vector<Device> &devices,
                    EngineOptions options, uint32_t stages)
        : pipeline_(place(model, devices, for_stages(options, stages)), model.sources, devices,
                    options.threads),
          ports_(model.graph.subgraphs[0]), stages_(stages) {}

    Capacity capacity() const override {
        Capacity capacity = pipeline_.capacity();
        capacity.stages = stages_;
        return capacity;
    }
    void submit(uint32_t subgraph, const bp_step &step) override {
        steps.push_back({step.token_count, step.sequence_count, step.selected_count,
                         step.output_rows[ports_.output_index(logits_port)],
                         step.output_rows[ports_.output_index(top_k_port)]});
        pipeline_.submit(subgraph, step);
        if (stages_ > 1) {
            pipeline_.wait();
        }
        ++in_flight_;
    }
    void sample(std::span<const bp_sampling> rows) override { pipeline_.sample(rows); }
    void wait() override {
        if (stages_ == 1) {
            pipeline_.wait();
        }
        depths.push_back(in_flight_--);
    }
    void copy_page(uint32_t group, uint32_t from, uint32_t to) override {
        pipeline_.copy_page(group, from, to);
    }
    bool can_touch_new_pages() const override { return has_memory; }
    std::vector<std::string> device_ids() const override { return {}; }
    std::string summary() const override { return {}; }
    void start_profile(Profile &) override {}

    std::vector<Step> steps;
    std::vector<uint32_t> depths; // how many steps were in flight at each wait
    bool has_memory = true;

private:
    static EngineOptions for_stages(EngineOptions options, uint32_t stages) {
        options.samples_on_device = options.samples_on_device && stages == 1;
        return options;
    }

    Pipeline pipeline_;
    Subgraph ports_;
    uint32_t stages_;
    uint32_t in_flight_ = 0;
};

struct WatchedEngine {
    WatchedEngine(const Model &model, const std::vector<Device> &devices,
                  const EngineOptions &options, uint32_t stages = 1)
        : engine(build_model_graph(model, options.candidates), [&](const ModelGraph &graph) {
              auto executor = std::make_unique<WatchedPipeline>(graph, devices, options, stages);
              pipeline = executor.get();
              return executor;
          }) {}

    WatchedPipeline *pipeline = nullptr;
    Engine engine;
};

} // namespace backplane::test
