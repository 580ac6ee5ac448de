// GGUF files as Ollama and older converters write them. Each must predict what the seeded model
// that it was made from does, which architectures_test.cpp holds to transformers' answers.
#include <algorithm>
#include <cmath>

#include <nlohmann/json.hpp>

#include "engine.hpp"
#include "families.hpp"
#include "huggingface/safetensors.hpp"
#include "reopened_models.hpp"
#include "seeded_model.hpp"
#include "tensor_views.hpp"
#include "test_devices.hpp"
#include "testing.hpp"
#include "tiny_model.hpp"

namespace backplane::test {
namespace {

struct Published : ReopenedModels {
    // The prompt is longer than the seeded models' windows.
    std::vector<float> logits(const Model &model) const {
        const std::string text = "A backplane joins the boards of a computer, and holds no parts.";
        const std::vector<int32_t> prompt(text.begin(), text.end());
        Engine engine(model, cpu(), {.context = 128, .threads = 1});
        const auto all = engine.prefill(0, prompt, Logits::all).logits();
        return {all.begin(), all.end()};
    }

    bool file_predicts_as(const Model &written, const Model &expected) {
        return std::ranges::equal(logits(reopened(written)), logits(expected),
                                  [](float a, float b) { return std::abs(a - b) < 1e-4f; });
    }
};

Model without_keys(Model model, std::initializer_list<std::string_view> keys) {
    const auto architecture = model.metadata.get<std::string>("general.architecture");
    for (const std::string_view key : keys) {
        model.metadata.erase(architecture + "." + std::string(key));
    }
    return model;
}

void respell_keys(Model &model, const std::string &from, const std::string &to) {
    Metadata respelled;
    for (const auto &[key, value] : model.metadata.entries()) {
        respelled.set(key.starts_with(from) ? to + key.substr(from.size()) : key, value);
    }
    model.metadata = respelled;
}

void respell_tensors(Model &model, std::string_view from, std::string_view to) {
    for (Tensor &tensor : model.tensors) {
        if (const size_t start = tensor.name.find(from); start != std::string::npos) {
            tensor.name.replace(start, from.size(), to);
        }
    }
}

// Puts one tensor in the place of several, with a run of each in turn. `run_count` is the number of
// runs in each, and `side` the dimension that grows.
void join_tensors(Model &model, const std::string &name, const std::vector<std::string> &names,
                  size_t side, uint64_t run_count = 1) {
    std::vector<Tensor> parts;
    for (const std::string &part : names) {
        parts.push_back(*model.find_tensor(part));
        std::erase_if(model.tensors, [&](const Tensor &tensor) { return tensor.name == part; });
    }
    Tensor joined{.name = name, .type = parts[0].type, .shape = parts[0].shape};
    joined.shape[side] = 0;
    std::vector<std::vector<std::byte>> stored;
    for (const Tensor &part : parts) {
        joined.shape[side] += part.shape[side];
        part.read(0, stored.emplace_back(part.byte_count()));
    }
    std::vector<std::byte> bytes;
    for (uint64_t run = 0; run < run_count; ++run) {
        for (const std::span<const std::byte> part : stored) {
            const auto piece = part.subspan(run * part.size() / run_count, part.size() / run_count);
            bytes.insert(bytes.end(), piece.begin(), piece.end());
        }
    }
    joined.read = [bytes](uint64_t offset, std::span<std::byte> out) {
        std::copy_n(&bytes[offset], out.size(), out.begin());
    };
    model.tensors.push_back(joined);
}

// Takes a value as `host inspect --json` prints it.
Value value_from(const nlohmann::json &printed) {
    if (printed.is_array()) {
        Value array = value_from(printed.at(0));
        array.is_array = true;
        for (size_t index = 1; index < printed.size(); ++index) {
            std::ranges::copy(value_from(printed[index]).numbers,
                              std::back_inserter(array.numbers));
        }
        return array;
    }
    if (printed.is_string()) {
        return Value::of(printed.get<std::string>());
    }
    if (printed.is_boolean()) {
        return Value::of(printed.get<bool>());
    }
    return printed.is_number_float() ? Value::of(printed.get<float>())
                                     : Value::of(printed.get<uint32_t>());
}

// released_keys.json has the architecture's keys that `quantize` of release 0.1.0 wrote for these
// seeded folders. They must stay enough, whatever a folder gives by now.
TEST_CASE_METHOD(Published, "the keys that the first release wrote keep their meaning") {
    const auto released = nlohmann::json::parse(read_file(BACKPLANE_RELEASED_KEYS));
    for (const auto &entry : released.items()) {
        CAPTURE(entry.key());
        const Model plain = seeded_case(entry.key());
        const std::string prefix = plain.metadata.get<std::string>("general.architecture") + ".";
        Model model = plain;
        for (const auto &[key, value] : plain.metadata.entries()) {
            if (key.starts_with(prefix)) {
                model.metadata.erase(key);
            }
        }
        for (const auto &key : entry.value().items()) {
            model.metadata.set(prefix + key.key(), value_from(key.value()));
        }
        CHECK(file_predicts_as(model, plain));
    }
}

TEST_CASE_METHOD(Published, "Ollama's Gemma 3 has its own keys, or none") {
    Model plain = seeded_case("gemma3");
    plain.metadata.set("gemma3.rope.freq_base", 3e4f);
    Model nested = plain;
    respell_keys(nested, "gemma3.rope.freq_base_swa", "gemma3.rope.local.freq_base");
    respell_keys(nested, "gemma3.rope.freq_base", "gemma3.rope.global.freq_base");
    CHECK(file_predicts_as(nested, plain));

    plain.metadata.set("gemma3.rope.freq_base", 1e6f);
    plain.metadata.set("gemma3.rope.freq_base_swa", 1e4f);
    plain.metadata.set("gemma3.context_length", 131072U);
    const Model unscaled = without_keys(plain, {"rope.scaling.type", "rope.scaling.factor"});
    Model bare = without_keys(unscaled, {"rope.freq_base", "rope.freq_base_swa",
                                         "attention.layer_norm_rms_epsilon",
                                         "attention.sliding_window_pattern"});
    bare.tensors.push_back(make_vector("v.post_layernorm.weight", {1, 2}));
    CHECK(file_predicts_as(bare, plain));
    CHECK_THAT(reopened(bare).summary(), has_text("runs as text"));

    // Only Ollama's files imply the scaling, and only with a long context.
    CHECK_FALSE(file_predicts_as(unscaled, plain));
    bare.metadata.set("gemma3.context_length", 32768U);
    CHECK(file_predicts_as(bare, unscaled));

    bare.tensors.push_back(make_vector("dense.0.weight", {1, 2}));
    CHECK_THROWS_WITH(logits(reopened(bare)), has_text("it embeds text"));
}

TEST_CASE_METHOD(Published, "the layers of Ollama's Gemma 3 tell which of its models it is") {
    const uint32_t layers = GENERATE(26, 34, 48, 62);
    CAPTURE(layers);
    nlohmann::json config = nlohmann::json::parse(case_config("gemma3"));
    config.update({{"num_hidden_layers", layers}, {"head_dim", 8}, {"query_pre_attn_scalar", 8}});
    if (layers == 26) { // The 1B scales nothing, and the others by 8.
        config.erase("rope_scaling");
    }
    write_seeded_folder(config.dump(), directory / "folder");
    const Model plain = load_model(directory / "folder");

    Model model = without_keys(plain, {"rope.scaling.type", "rope.scaling.factor"});
    if (layers == 26) {
        model.metadata.set("gemma3.final_logit_softcapping", 30.0f);
    }
    CHECK_FALSE(file_predicts_as(model, plain)); // Another converter's file means what it says.
    model.metadata.set("tokenizer.ggml.add_padding_token", false);
    CHECK(file_predicts_as(model, plain));
}

TEST_CASE_METHOD(Published, "Ollama's gpt-oss has its own names, and joined matrices") {
    for (const std::string name : {"gpt_oss", "gpt_oss_mxfp4"}) {
        CAPTURE(name);
        const Model plain = seeded_case(name);
        Model model = without_keys(plain, {"rope.scaling.type", "rope.scaling.yarn_truncate",
                                           "attention.sliding_window_pattern"});
        model.metadata.set("general.architecture", "gptoss");
        respell_keys(model, "gpt-oss.", "gptoss.");
        respell_tensors(model, "attn_output", "attn_out");
        respell_tensors(model, "attn_sinks.weight", "attn_sinks");
        respell_tensors(model, "post_attention_norm", "ffn_norm");
        for (const std::string suffix : {".weight", ".bias"}) {
            const size_t side = suffix == ".weight" ? 1 : 0;
            join_tensors(
                model, "blk.1.attn_qkv" + suffix,
                {"blk.1.attn_q" + suffix, "blk.1.attn_k" + suffix, "blk.1.attn_v" + suffix}, side);
            join_tensors(model, "blk.2.ffn_gate_up_exps" + suffix,
                         {"blk.2.ffn_gate_exps" + suffix, "blk.2.ffn_up_exps" + suffix}, side,
                         4 * 96); // an output of each of the experts
        }
        CHECK(file_predicts_as(model, plain));
    }
}

TEST_CASE_METHOD(Published, "Ollama's Qwen, Gemma 4 and Mistral have their own forms") {
    Model model = seeded_case("qwen3_5");
    respell_tensors(model, "ssm_dt.bias", "ssm_dt");
    model.metadata.set("qwen35.attention.head_count_kv", std::vector<int32_t>{0, 0, 0, 2});
    model.tensors.push_back(make_vector("mtp.norm.weight", {1, 2}));
    CHECK(file_predicts_as(model, seeded_case("qwen3_5")));

    model = seeded_case("qwen3_moe_unnormalized");
    respell_keys(model, "qwen3moe.expert_weights_norm", "qwen3moe.norm_top_k_prob");
    CHECK(file_predicts_as(model, seeded_case("qwen3_moe_unnormalized")));

    model = without_keys(seeded_case("gemma4_moe"), {"rope.freq_base", "rope.freq_base_swa"});
    respell_tensors(model, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale");
    respell_tensors(model, "layer_output_scale.weight", "layer_scalar");
    respell_tensors(model, "post_ffw_norm", "ffn_post_norm");
    CHECK(file_predicts_as(model, seeded_case("gemma4_moe")));

    model = seeded_case("mistral");
    model.metadata.set("llama.rope.dimension_count", 64U / 4);
    CHECK(file_predicts_as(model, seeded_case("mistral")));
}

TEST_CASE_METHOD(Published, "Ollama's Ministral 3, Mistral Small 3 and LFM2 have their own forms") {
    Model model = without_keys(seeded_case("ministral3"), {"rope.scaling.attn_factor"});
    CHECK_FALSE(file_predicts_as(model, seeded_case("ministral3")));
    model.metadata.set("mistral3.rope.scaling.mscale_all_dim", 1.0f);
    respell_keys(model, "mistral3.attention.temperature_scale", "mistral3.rope.scaling_beta");
    CHECK(file_predicts_as(model, seeded_case("ministral3")));

    model = seeded_case("mistral3");
    model.metadata.set("mistral3.rope.scaling.type", "");
    model.metadata.set("mistral3.rope.scaling.factor", 0.0f);
    CHECK(file_predicts_as(model, seeded_case("mistral3")));

    model = seeded_case("lfm2");
    respell_tensors(model, "token_embd_norm", "output_norm");
    CHECK(file_predicts_as(model, seeded_case("lfm2")));
}

TEST_CASE_METHOD(Published, "converters give OLMo 3 its whole attention_factor") {
    const std::string key = GENERATE("attn_factor", "yarn_attn_factor");
    Model model =
        without_keys(seeded_case("olmo3"), {"rope.scaling.attn_factor", "rope.freq_base_swa",
                                            "attention.sliding_window_pattern"});
    model.metadata.erase("tokenizer.backplane.steps");
    model.metadata.set("olmo2.rope.scaling." + key, 1.25f);
    model.metadata.set("general.architecture", "olmo3");
    respell_keys(model, "olmo2.", "olmo3.");
    CHECK(file_predicts_as(model, seeded_case("olmo3")));
}

TEST_CASE_METHOD(Published, "the first files of Qwen3-Next join the inputs of the delta rule") {
    const TemporaryDirectory folder;
    write_seeded_folder(case_config("qwen3_next"), folder.path());
    const auto is_joined = [](std::string_view name) {
        return name.ends_with("0.linear_attn.in_proj_qkvz.weight");
    };
    Model model = seeded_case("qwen3_next");
    std::erase_if(model.tensors, [](const Tensor &tensor) {
        return tensor.name == "blk.0.attn_qkv.weight" || tensor.name == "blk.0.attn_gate.weight";
    });
    model.tensors.push_back(read_safetensors(folder.path(), {}, is_joined).tensors.at(0));
    model.tensors.back().name = "blk.0.ssm_in.weight";
    CHECK(file_predicts_as(model, seeded_case("qwen3_next")));
}

TEST_CASE_METHOD(Published, "Ollama can say that neighbouring heads of Qwen 3.5 share a key") {
    Model grouped = seeded_case("qwen3_5");
    grouped.metadata.set("qwen35.ssm.v_head_reordered", false);

    // The same model with a copy of its query and key for each of the 6 heads, which share 2.
    constexpr uint64_t head_size = 32;
    const auto source_row = [](uint64_t row) {
        const uint64_t head = row / head_size; // 6 of queries, 6 of keys, and then the values
        return (head < 12 ? head / 3 : head - 8) * head_size + row % head_size;
    };
    Model copied = seeded_case("qwen3_5");
    copied.metadata.set("qwen35.ssm.group_count", 6U);
    for (Tensor &tensor : copied.tensors) {
        if (tensor.name.ends_with("attn_qkv.weight") || tensor.name.ends_with("conv1d.weight")) {
            tensor = picked_rows(tensor, 18 * head_size, source_row);
        }
    }
    CHECK(file_predicts_as(grouped, copied));
    CHECK_FALSE(file_predicts_as(grouped, seeded_case("qwen3_5")));
}

TEST_CASE_METHOD(Published, "DeepSeek's first files join the matrices that expand the latent") {
    const TemporaryDirectory folder;
    write_seeded_folder(case_config("deepseek_v2"), folder.path());
    const Model plain = load_model(folder.path());
    Model model = without_keys(
        plain, {"attention.key_length_mla", "attention.value_length_mla", "expert_gating_func"});
    model.metadata.set("deepseek2.attention.key_length", 32U);
    model.metadata.set("deepseek2.attention.value_length", 24U);
    model.metadata.set("deepseek2.attention.head_count_kv", 4U);
    std::erase_if(model.tensors, [](const Tensor &tensor) {
        return tensor.name.ends_with("_k_b.weight") || tensor.name.ends_with("_v_b.weight");
    });
    const auto is_joined = [](std::string_view name) { return name.ends_with("kv_b_proj.weight"); };
    std::ranges::copy(read_safetensors(folder.path(), {}, is_joined).tensors,
                      std::back_inserter(model.tensors));
    respell_tensors(model, "model.layers", "blk");
    respell_tensors(model, "self_attn.kv_b_proj", "attn_kv_b");
    CHECK(file_predicts_as(model, plain));

    const Metadata repaired = reopened(model).metadata;
    for (const auto &[key, value] : plain.metadata.entries()) {
        if (key.starts_with("deepseek2.attention.")) {
            CAPTURE(key);
            CHECK(*repaired.find_value(key) == value);
        }
    }
}

TEST_CASE_METHOD(Published, "files that do not say how experts are chosen get their model's way") {
    const Model flash = seeded_case("glm4_moe_lite");
    Model ollamas = without_keys(flash, {"expert_gating_func", "expert_group_count"});
    respell_keys(ollamas, "deepseek2.", "glm4moelite.");
    ollamas.metadata.set("general.architecture", "glm4moelite");
    CHECK(file_predicts_as(ollamas, flash));

    Model large =
        without_keys(seeded_case("deepseek_v3"), {"expert_group_count", "expert_group_used_count"});
    large.metadata.set("deepseek2.block_count", 61U);
    large.metadata.set("deepseek2.expert_count", 256U);
    CHECK(architecture_keys(large).get<uint32_t>("deepseek2.expert_group_count") == 8);
    CHECK(architecture_keys(large).get<uint32_t>("deepseek2.expert_group_used_count") == 4);
    large.metadata.set("deepseek2.expert_count", 384U); // Kimi K2
    CHECK_FALSE(architecture_keys(large).contains("deepseek2.expert_group_count"));
}

TEST_CASE_METHOD(Published, "Ollama's Nemotron has its own names") {
    const Model plain = seeded_case("nemotron_h_moe_latent");
    Model model = without_keys(plain, {"expert_gating_func"});
    respell_keys(model, "nemotron_h_moe.", "nemotron_h_omni.");
    model.metadata.set("general.architecture", "nemotron_h_omni");
    respell_tensors(model, "latent_down", "latent_in");
    respell_tensors(model, "latent_up", "latent_out");
    model.tensors.push_back(make_vector("mtp.layers.0.enorm.weight", {1, 2}));
    CHECK(file_predicts_as(model, plain));
}

TEST_CASE_METHOD(Published, "files of Qwen3.8-Flash-Next may join the matrices of one input") {
    const Model plain = seeded_case("qwen4_exp");
    Model model = without_keys(plain, {"ssm.sigmoid_gate", "expert_weights_norm"});
    const auto join = [&](const std::string &name, const char *first, const char *second) {
        const auto full = [](const std::string &part) { return "blk.1." + part + ".weight"; };
        join_tensors(model, full(name), {full(first), full(second)}, 1);
    };
    join("attn_qkv_gate", "attn_qkv", "attn_gate");
    join("ssm_beta_alpha", "ssm_beta", "ssm_alpha");
    join("hc_attn_down_inject", "hc_attn_down", "hc_attn_inject");
    join("hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject");
    CHECK(file_predicts_as(model, plain));
}

TEST_CASE_METHOD(Published, "of a table of n-grams, only the rows of the text are read") {
    Model model = seeded_case("qwen4_exp");
    const auto table =
        std::ranges::find(model.tensors, "per_layer_token_embd.weight", &Tensor::name);
    uint64_t bytes_read = 0;
    table->read = [&bytes_read, read = table->read](uint64_t offset, std::span<std::byte> out) {
        bytes_read += out.size();
        read(offset, out);
    };
    Engine engine(model, cpu(), {.context = 128, .threads = 1});
    CHECK(bytes_read == 0);
    engine.prefill(0, std::vector{1, 2, 3}, Logits::all);
    CHECK(bytes_read == 3 * 128 * sizeof(uint16_t));

    model.metadata.set("qwen4exp.ple.head_offsets", std::vector{0, 53, 112, 250});
    CHECK_THROWS_WITH(logits(model), has_text("head 3 of its n-grams"));
}

TEST_CASE_METHOD(Published, "a key that is left out has the value of the model's own family") {
    Model plain = seeded_case("gemma2");
    plain.metadata.set("gemma2.attn_logit_softcapping", 50.0f);
    plain.metadata.set("gemma2.final_logit_softcapping", 30.0f);
    CHECK(file_predicts_as(
        without_keys(plain, {"rope.freq_base", "attn_logit_softcapping", "final_logit_softcapping",
                             "attention.sliding_window_pattern"}),
        plain));
    for (const std::string name : {"gemma2_27b", "gemma3_27b"}) {
        plain = seeded_case(name);
        CHECK(file_predicts_as(without_keys(plain, {"attention.scale"}), plain));
    }
    plain = seeded_case("llama_linear");
    Model early = without_keys(plain, {"rope.freq_base"});
    respell_keys(early, "llama.rope.scaling.factor", "llama.rope.scale_linear");
    CHECK(file_predicts_as(early, plain));
}

TEST_CASE("a key that could only be guessed is asked for by name") {
    const std::pair<std::string, std::string> cases[] = {
        {"mixtral", "rope.freq_base"},
        {"qwen2", "rope.freq_base"},
        {"qwen3", "rope.freq_base"},
        {"qwen3_5", "rope.freq_base"},
        {"smollm3", "rope.freq_base"},
        {"gpt_oss", "rope.freq_base"},
        {"qwen3", "attention.key_length"},
        {"qwen3", "attention.head_count_kv"},
        {"qwen3", "attention.layer_norm_rms_epsilon"},
        {"qwen2_yarn", "rope.scaling.factor"},
        {"qwen3_5", "rope.dimension_count"},
        {"qwen3_next", "rope.dimension_count"},
        {"glm4", "rope.dimension_count"},
        {"glm4_moe", "rope.dimension_count"},
        {"minimax_m2", "rope.dimension_count"},
        {"deepseek_v3", "rope.dimension_count"},
        {"deepseek_v3", "expert_group_used_count"},
        {"granite4_hybrid", "rope.scaling.finetuned"},
        {"qwen4_exp", "attention.compress_ratios"},
        {"qwen4_exp", "ple.layer_multipliers"},
        {"granite", "attention.scale"},
        {"granite", "residual_scale"},
        {"ministral3", "rope.scaling.original_context_length"},
        {"olmo3", "attention.sliding_window"},
        {"gemma3", "attention.sliding_window"},
        {"gemma4", "attention.sliding_window"},
        {"gemma4", "attention.sliding_window_pattern"},
        {"gemma4", "attention.key_length_swa"},
        {"gemma4", "embedding_length_per_layer_input"},
        {"gpt_oss", "attention.sliding_window"},
        {"gpt_oss", "rope.scaling.original_context_length"},
        {"phi3_long", "rope.scaling.original_context_length"},
        {"phi3_long", "rope.scaling.attn_factor"},
    };
    for (const auto &entry : cases) {
        CAPTURE(entry.first);
        CHECK_THROWS_WITH(
            build_model_graph(without_keys(seeded_case(entry.first), {entry.second}), 1),
            has_text(entry.second));
    }
}

TEST_CASE_METHOD(Published, "tensors that would be misread are refused by name") {
    Model model = seeded_case("qwen3");
    model.tensors.push_back(make_vector("blk.0.ffn_up.scale", {2}));
    CHECK_THROWS_WITH(logits(model), has_text("blk.0.ffn_up.scale"));

    model.tensors.back() = make_vector("blk.0.attn_qkv.bias", {1, 2, 3});
    CHECK_THROWS_WITH(reopened(model), has_text("blk.0.attn_qkv.bias has 3 rows"));
}

} // namespace
} // namespace backplane::test
