// Each architecture against what transformers made of the same seeded folder, which
// with_transformers.py recorded. However a model is stored, batched or placed, that is the answer.
#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "backplane/decode.h"
#include "engine.hpp"
#include "packed_folder.hpp"
#include "prompt_runs.hpp"
#include "quantizer.hpp"
#include "random_blocks.hpp"
#include "seeded_gguf.hpp"
#include "seeded_model.hpp"
#include "tensor_views.hpp"
#include "test_devices.hpp"
#include "testing.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

using Json = nlohmann::json;
using Names = std::vector<std::string>;
using Numbers = std::vector<uint32_t>;

const Json &recorded() {
    static const Json file = Json::parse(read_file(BACKPLANE_RECORDED));
    return file;
}

Names recorded_cases() {
    Names names;
    for (const auto &entry : recorded().at("log_probabilities").items()) {
        names.push_back(entry.key());
    }
    return names;
}

// Those with experts, a window, shared or latent caches, recurrent layers or factors by position.
const Names unusual_cases = {
    "mixtral",    "mistral_window",     "gemma4",          "gemma4_moe",     "gpt_oss",
    "qwen3_5",    "qwen3_5_moe",        "qwen3_next",      "lfm2",           "olmo3",
    "ministral3", "granite_moe_shared", "granite4_hybrid", "nemotron_h_moe", "deepseek_v3",
    "glm4_moe",   "qwen4_exp"};

struct Seeded : TestDevices {
    Engine start(const Model &model, std::vector<Device> devices, EngineOptions options) const {
        options.context = recorded().at("context");
        options.threads = 1;
        return {model, std::move(devices), options};
    }

    // Logits deviate by about 1. The bound is twice an operation's, since four layers add theirs in
    // squares.
    void check(const std::string &name, const Prediction &prediction, uint32_t sequence,
               size_t row) const {
        CAPTURE(sequence);
        const std::vector<double> expected = recorded().at("log_probabilities").at(name).at(row);
        double squares = 0;
        for (size_t id = 0; id < expected.size(); ++id) {
            squares +=
                std::pow(prediction.log_probability(prediction.logits()[id]) - expected[id], 2);
        }
        CAPTURE(name, runs.positions[row]);
        CHECK(
            std::sqrt(squares / static_cast<double>(expected.size())) <
            2 * (name.ends_with("mxfp4") ? BP_TOLERANCE_QUANTIZED_MATMUL : BP_TOLERANCE_ATTENTION));
    }

    void check_prompt(Engine &engine, const std::string &name) const {
        runs.alone(engine, std::bind_front(&Seeded::check, this, name));
    }

    const std::string text = recorded().at("prompt");
    const PromptRuns runs{{text.begin(), text.end()}, recorded().at("positions")};
};

// The device of each node with this operation.
Numbers devices_of(const Placement &placement, uint32_t op) {
    Numbers devices;
    for (const Part &part : placement.parts) {
        devices.insert(devices.end(), std::ranges::count(part.nodes, op, &bp_node::op),
                       part.device);
    }
    return devices;
}

Model with_changes(const std::string &name, const Json &changes) {
    Json config = Json::parse(case_config(name));
    config.merge_patch(changes);
    const TemporaryDirectory folder;
    write_seeded_folder(config.dump(), folder.path());
    return load_model(folder.path());
}

// Makes a GPU decline what a plugin from before experts and recurrent layers would.
struct OlderPlugin {
    explicit OlderPlugin(Device &device) : table(*device.plugin) {
        table.supports = [](const bp_device *, const bp_graph *, const bp_node *node) {
            return node->op <= BP_OP_TOP_K;
        };
        device.plugin = &table;
    }

    bp_plugin table;
};

} // namespace

TEST_CASE_METHOD(Seeded, "each architecture gives transformers' log-probabilities") {
    for (const std::string &name : recorded_cases()) {
        const Model model = seeded_case(name);
        Engine engine = start(model, cpu(), {});
        check_prompt(engine, name);
    }
}

TEST_CASE_METHOD(Seeded, "each gives them from the GGUF file that we write, too") {
    const TemporaryDirectory directory;
    for (const std::string &name : recorded_cases()) {
        quantize(seeded_case(name), directory / "model.gguf", {.type = BP_TYPE_F16});
        const Model model = load_model(directory / "model.gguf");
        Engine engine = start(model, cpu(), {});
        check_prompt(engine, name);
    }
}

TEST_CASE_METHOD(Seeded, "a prompt beyond the window gives them in chunks of any size") {
    for (const std::string &name : unusual_cases) {
        const Model model = seeded_case(name);
        for (const uint32_t batch : {1, 7, 65}) {
            CAPTURE(batch);
            Engine engine = start(model, cpu(), {.batch = batch});
            check_prompt(engine, name);
        }
    }
}

TEST_CASE_METHOD(Seeded, "sequences that share steps each give them") {
    for (const std::string &name : unusual_cases) {
        const Model model = seeded_case(name);
        Engine engine =
            start(model, cpu(),
                  {.batch = PromptRuns::shared_batch, .sequences = PromptRuns::sequence_count});
        runs.together(engine, std::bind_front(&Seeded::check, this, name));
    }
}

TEST_CASE_METHOD(Seeded, "a model gives them however it is split between devices") {
    for (const std::string &name : unusual_cases) {
        const Model model = seeded_case(name);
        Engine whole = start(model, gpus(), {});
        CHECK(whole.device_ids() == Names{"mock0"});
        check_prompt(whole, name);

        // Gemma 4's last layers are then on other devices than the caches that they read.
        Engine split = start(model, gpus({1024, 1024}), {.gpu_layers = 4, .cpu_expert_layers = 3});
        check_prompt(split, name);

        std::vector<Device> devices = gpus();
        const OlderPlugin older(devices[0]);
        Engine partial = start(model, devices, {});
        check_prompt(partial, name);
    }
}

TEST_CASE_METHOD(Seeded, "the experts of Mixtral's first files, stored one by one, give them") {
    Model model = seeded_case("mixtral");
    for (Tensor stack : std::exchange(model.tensors, {})) {
        const size_t end = stack.name.find("_exps");
        if (end == std::string::npos) {
            model.tensors.push_back(stack);
            continue;
        }
        const uint64_t rows = stack.shape[1];
        stack.shape = {stack.shape[0], rows * stack.shape[2]};
        for (uint64_t expert = 0; expert < stack.shape[1] / rows; ++expert) {
            model.tensors.push_back(row_range(stack, expert * rows, rows));
            model.tensors.back().name =
                stack.name.substr(0, end) + "." + std::to_string(expert) + ".weight";
        }
    }
    Engine engine = start(model, cpu(), {});
    check_prompt(engine, "mixtral");
}

TEST_CASE_METHOD(Seeded, "blocks that only draft tokens are left out") {
    Model model = seeded_case("qwen3_5");
    model.metadata.set("qwen35.block_count", 5U);
    model.metadata.set("qwen35.nextn_predict_layers", 1U);
    Engine engine = start(model, cpu(), {});
    check_prompt(engine, "qwen3_5");
}

TEST_CASE_METHOD(Seeded, "so are the layers of a folder that follow those in its config.json") {
    for (const std::string name : {"deepseek_v3", "glm4_moe"}) {
        Json longer = Json::parse(case_config(name));
        longer["num_hidden_layers"] = 5;
        const TemporaryDirectory folder;
        write_seeded_folder(longer.dump(), folder.path());
        write_folder_without_weights(case_config(name), folder.path());
        const Model model = load_model(folder.path());
        CHECK_FALSE(model.find_tensor("blk.4.attn_norm.weight"));
        Engine engine = start(model, cpu(), {});
        check_prompt(engine, name);
    }
}

TEST_CASE_METHOD(TestDevices, "experts stay on the CPU as asked, or as far as memory is short") {
    // Each of the four layers has 3 MiB of experts, and the rest takes less than 1 MiB in all.
    const Model model = with_changes("mixtral", {{"intermediate_size", 2048}});
    const ModelGraph graph = build_model_graph(model, 1);
    const auto plan = [&](const std::vector<uint64_t> &mebibytes, EngineOptions options = {}) {
        options.context = 64;
        options.batch = 1;
        return place(graph, gpus(mebibytes), options);
    };
    const auto experts = [](const Placement &placement) {
        return devices_of(placement, BP_OP_EXPERT_SUM);
    };
    CHECK(experts(plan({64})) == Numbers{0, 0, 0, 0});
    CHECK(experts(plan({64}, {.cpu_expert_layers = 3})) == Numbers{1, 1, 1, 0});
    CHECK(experts(plan({64}, {.cpu_expert_layers = UINT32_MAX})) == Numbers{1, 1, 1, 1});

    const Placement short_of_memory = plan({8});
    CHECK(experts(short_of_memory) == Numbers{1, 0, 1, 0});
    CHECK(devices_of(short_of_memory, BP_OP_GATED_ACTIVATION) == Numbers{1, 0, 1, 0});
    CHECK(short_of_memory.layer_counts == Numbers{5, 0});
    CHECK(short_of_memory.cpu_expert_layers == 2);
    CHECK(experts(plan({8}, {.gpu_layers = 99})) == Numbers{1, 0, 1, 0});
    CHECK(experts(plan({4, 4}, {.split = {2, 3}})) == Numbers{2, 0, 2, 1});

    const Placement forbidden = plan({8}, {.cpu_expert_layers = 0});
    CHECK(forbidden.layer_counts == Numbers{3, 2});
    CHECK(forbidden.cpu_expert_layers == 0);
}

TEST_CASE_METHOD(TestDevices, "a GPU without the newer operations is left once for each block") {
    std::vector<Device> devices = gpus();
    const OlderPlugin older(devices[0]);
    const Model model = seeded_case("qwen3_5_moe"); // three recurrent layers, five with experts
    const Placement placement = place(build_model_graph(model, 1), devices, {});
    CHECK(std::ranges::count(placement.parts, 1, &Part::device) == 3 + 5);
    CHECK(std::ranges::count(devices_of(placement, BP_OP_MATMUL), 1) == 0);
    CHECK(placement.cpu_expert_layers == 5);
}

TEST_CASE_METHOD(TestDevices, "a window's cache and a state do not grow with the context") {
    const auto pages = [&](const std::string &name, uint32_t context) {
        const Model model = seeded_case(name);
        const EngineOptions options{.context = context, .batch = 64};
        const Placement placement = place(build_model_graph(model, 1), cpu(), options);
        Numbers counts;
        for (const bp_cache_info &cache : placement.graph.caches) {
            counts.push_back(cache.page_count);
        }
        return counts;
    };
    CHECK(pages("gemma2", 512) == Numbers{4, 8, 4, 8});
    CHECK(pages("gemma2", 1024) == Numbers{4, 16, 4, 16});
    CHECK(pages("gemma4", 1024) == Numbers{4, 16, 4, 16}); // for six layers
    CHECK(pages("qwen3_5", 1024) == Numbers{1, 1, 1, 1, 1, 1, 16});
}

TEST_CASE_METHOD(TestDevices, "latent attention caches one row for all heads") {
    const ModelGraph graph = build_model_graph(seeded_case("deepseek_v3"), 1);
    const Placement placement = place(graph, cpu(), {.context = 256, .cache_type = BP_TYPE_Q8_0});
    REQUIRE(placement.graph.caches.size() == 4);
    for (const bp_cache_info &cache : placement.graph.caches) {
        CHECK(cache.head_count * cache.head_size == 64 + 16);
        CHECK(cache.type == BP_TYPE_F16);
        CHECK(cache.page_count == 4);
    }
}

TEST_CASE_METHOD(TestDevices, "recurrent states count against a GPU's memory") {
    // Each of the three recurrent layers has 24 KiB of state for a sequence, and 0.3 MiB of
    // weights.
    const Model model = seeded_case("qwen3_5");
    const ModelGraph graph = build_model_graph(model, 1);
    const auto states = [&](uint32_t sequences) {
        return devices_of(
            place(graph, gpus({4}), {.context = 64, .batch = 1, .sequences = sequences}),
            BP_OP_GATED_DELTA_RULE);
    };
    CHECK(states(1) == Numbers{0, 0, 0});
    CHECK(states(40).front() == 1);
}

TEST_CASE("a model that does not hold together is refused with the cause") {
    const auto refusal = [](const std::string &name, const std::string &key, auto value) {
        Model model = seeded_case(name);
        model.metadata.set(key, value);
        try {
            build_model_graph(model, 1);
        } catch (const std::runtime_error &error) {
            return std::string(error.what());
        }
        return std::string("no error");
    };
    CHECK_THAT(refusal("qwen3", "general.architecture", "mamba"),
               has_text("'mamba', and the known ones are deepseek2, gemma2"));
    CHECK_THAT(refusal("qwen3", "qwen3.rope.scaling.type", "dynamic"), has_text("'dynamic'"));
    CHECK_THAT(refusal("qwen3", "qwen3.rope.scaling.type", "longrope"),
               has_text("lacks the tensor rope_factors"));
    CHECK_THAT(refusal("mixtral", "llama.expert_used_count", 5U), has_text("not from 1 to 4"));
    CHECK_THAT(refusal("phi3", "phi3.feed_forward_length", 100U), has_text("200 rows or more"));
    CHECK_THAT(refusal("gemma4", "gemma4.attention.shared_kv_layers", 5U),
               has_text("no earlier layer fills"));
    CHECK_THAT(refusal("gemma4", "gemma4.attention.head_count_kv", std::vector<int32_t>{1}),
               has_text("1 elements, for 6 layers"));
    CHECK_THAT(refusal("qwen3_5", "qwen35.ssm.conv_kernel", 3U), has_text("ssm_conv1d"));
}

TEST_CASE("a folder that needs an operation that we lack is refused by name") {
    CHECK_THROWS_WITH(with_changes("nemotron_h", {{"time_step_limit", {0, 0.1}}}),
                      has_text("time_step_limit") && has_text("no upper limit"));
    CHECK_THROWS_WITH(with_changes("nemotron_h", {{"mlp_hidden_act", "gelu"}}), has_text("'gelu'"));
    CHECK_THROWS_WITH(with_changes("deepseek_v3", {{"rope_interleave", false}}),
                      has_text("rope_interleave"));
    CHECK_THROWS_WITH(with_changes("deepseek_v3", {{"scoring_func", "softmax"}}),
                      has_text("scoring_func"));
    CHECK_THROWS_WITH(with_changes("deepseek_v2", {{"topk_method", "noaux_tc"}}),
                      has_text("topk_method"));
    CHECK_THROWS_WITH(with_changes("lfm2", {{"conv_bias", true}}), has_text("conv_bias"));
    CHECK_THROWS_WITH(with_changes("mistral3", {{"text_config", {{"model_type", "mistral4"}}}}),
                      has_text("'mistral4'"));
}

TEST_CASE("each architecture holds together at a size that a fuzzer can start from") {
    const Json smallest = Json::parse(R"({
        "vocab_size": 259, "hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "global_head_dim": 16,
        "n_embd": 2, "n_head": 2, "n_layer": 2, "n_positions": 8, "num_experts": 3,
        "num_local_experts": 2, "moe_intermediate_size": 2, "shared_expert_intermediate_size": 2,
        "linear_key_head_dim": 2, "linear_value_head_dim": 2, "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 1, "mamba_n_heads": 2, "mamba_d_head": 2,
        "mamba_head_dim": 2, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 2,
        "hc_lowrank": 2})");
    for (const std::string &name : recorded_cases()) {
        Json config = Json::parse(case_config(name));
        config.erase("quantization_config"); // whose blocks are longer than these rows
        Json &text = config.contains("text_config") ? config["text_config"] : config;
        for (const auto &[key, value] : smallest.items()) {
            if (text.contains(key) && text[key] != 0) {
                text[key] = value;
            }
        }
        if (Json &types = text["layer_types"]; types.is_array()) {
            types = Json::array({types.front(), "full_attention"});
        }
        const TemporaryDirectory folder;
        write_seeded_folder(config.dump(), folder.path());
        keep_fuzz_seed_of_folder(folder.path());
        CAPTURE(name);
        CHECK_NOTHROW(build_model_graph(load_model(folder.path()), 1));
    }
}

TEST_CASE("the generator's weights depend on the seed alone") {
    const auto weights = [](uint64_t seed) {
        const TemporaryDirectory folder;
        write_seeded_folder(case_config("qwen2"), folder.path(), seed);
        return read_file(folder / "model.safetensors");
    };
    CHECK((weights(2) == weights(2)));
    CHECK((weights(2) != weights(3)));
}

TEST_CASE("random blocks of every type have the deviation asked for, around zero") {
    for (bp_type type = 0; type < 2000; ++type) {
        if (const bp_type_traits traits = bp_traits(type); traits.name) {
            std::vector<float> weights(1 << 18);
            const auto blocks = random_blocks(type, weights.size() / traits.block_length, 0.02, 1);
            bp_decode(type, blocks.data(), weights.size(), weights.data());
            double mean = 0;
            double variance = 0;
            for (const double weight : weights) {
                mean += weight / static_cast<double>(weights.size());
                variance += weight * weight / static_cast<double>(weights.size());
            }
            CAPTURE(traits.name);
            CHECK(std::abs(mean) < 0.0002);
            CHECK(std::abs(std::sqrt(variance) - 0.02) < 0.002);
        }
    }
}

TEST_CASE_METHOD(Seeded, "a generated GGUF file has the folder's tensors, and runs") {
    const TemporaryDirectory directory;
    for (const std::string name : {"gpt2", "llama3", "qwen3_moe", "qwen3_5", "gemma4", "gpt_oss"}) {
        CAPTURE(name);
        write_seeded_gguf(case_config(name), directory / "model.gguf", weight_type_named("mxfp4"));
        const Model model = load_model(directory / "model.gguf");
        for (const Tensor &tensor : seeded_case(name).tensors) {
            REQUIRE(model.find_tensor(tensor.name));
            CHECK(model.find_tensor(tensor.name)->shape == tensor.shape);
        }
        const Tensor *experts = model.find_tensor("blk.0.ffn_up_exps.weight");
        CHECK((experts ? experts : model.find_tensor("blk.0.ffn_up.weight"))->type ==
              BP_TYPE_MXFP4);

        Engine engine = start(model, cpu(), {});
        const auto logits = engine.prefill(0, runs.prompt, Logits::all).logits();
        const auto [lowest, highest] = std::ranges::minmax(logits);
        CHECK(highest - lowest > 1);
        CHECK(highest - lowest < 100);
    }
}
