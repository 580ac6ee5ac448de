#include "safetensors.hpp"
#include "seeded_cases.hpp"
#include "tensor_views.hpp"
#include "tiny_model.hpp"

namespace backplane::test {
namespace {

void check_on_first_device(const Answering &model) {
    const std::vector<std::string> first = {Answering::devices().front().id};
    CHECK(model.engine.device_ids() == first);
    CHECK(model.engine.tower()->device_ids() == first);
}

// Writes the case as Ollama did: one file, whose tower has the names that `renames` gives.
Model as_ollamas_file(const SeededCase &seeded,
                      const std::vector<std::pair<std::string, std::string>> &renames,
                      const std::map<std::string, Value> &keys) {
    Model model = load_model(seeded.folder.path());
    for (Tensor tensor : read_safetensors_file(seeded.folder / "model.safetensors").tensors) {
        for (const auto &[from, to] : renames) {
            if (const size_t at = tensor.name.find(from); at != std::string::npos) {
                tensor.name.replace(at, from.size(), to);
            }
        }
        if (tensor.name.ends_with("soft_emb_norm.weight")) {
            tensor = with_values(tensor, [](float shift) { return 1 + shift; });
        }
        if (tensor.name.starts_with("v.") || tensor.name.starts_with("mm.")) {
            model.tensors.push_back(tensor);
        }
    }
    for (const auto &[key, value] : keys) {
        model.metadata.set(model.metadata.get<std::string>("general.architecture") + key, value);
    }
    write_gguf(model, seeded.folder / "blob");
    model = load_model(seeded.folder / "blob");
    attach_tower(model);
    REQUIRE(model.notices.empty());
    return model;
}

} // namespace

TEST_CASE("each tower gives transformers' answer to two images of different shapes", "[devices]") {
    const SeededCase seeded(GENERATE("smolvlm", "gemma3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5",
                                     "gemma4", "gemma4_both_ways", "gemma4_unified"));
    const uint32_t batch = GENERATE(0, 19);
    INFO(seeded.name << " in batches of " << batch);
    Model whole = seeded.with_tower();
    REQUIRE(whole.notices == std::vector<std::string>());
    Answering model(std::move(whole), batch);

    check_answer(model.answer(text_question()), seeded.record);
    CHECK(model.engine.tower()->device_ids().empty()); // It has taken no memory yet.

    // Text, images and the same images in another scope share their steps.
    const std::vector<Answered> answers =
        model.answer({model.request({text_question()}, "a"), model.request({image_question()}),
                      model.request({image_question()}, "b")});
    check_answer(answers[0], seeded.record);
    check_answer(answers[1], seeded.record.at("images"));
    check_answer(answers[2], seeded.record.at("images"));
    check_on_first_device(model);
}

TEST_CASE("the projector that llama.cpp converts gives the same answer", "[devices]") {
    const SeededCase seeded(
        GENERATE("smolvlm", "gemma3", "qwen3_vl", "gemma4", "gemma4_both_ways", "gemma4_unified"));
    INFO(seeded.name);
    Answering model(seeded.with_tower(fixture_path("files/mmproj-" + seeded.name + ".gguf")));
    check_answer(model.answer(image_question()), seeded.record.at("images"));
    check_on_first_device(model);
}

TEST_CASE("the tower inside Ollama's file gives the same answer") {
    SECTION("Gemma 3") {
        const SeededCase seeded("gemma3");
        Answering model(as_ollamas_file(seeded,
                                        {{"model.vision_tower", "vision_tower"},
                                         {"model.multi_modal", "multi_modal"},
                                         {"vision_tower.vision_model", "vision_tower"},
                                         {"vision_tower.embeddings", "v"},
                                         {"vision_tower.encoder.layers", "v.blk"},
                                         {"vision_tower", "v"},
                                         {"self_attn.q_proj", "attn_q"},
                                         {"self_attn.k_proj", "attn_k"},
                                         {"self_attn.v_proj", "attn_v"},
                                         {"self_attn.out_proj", "attn_output"},
                                         {"multi_modal_projector", "mm"},
                                         {"projection_weight", "projection.weight"}},
                                        {{".vision.block_count", Value::of(2U)},
                                         {".vision.embedding_length", Value::of(24U)},
                                         {".vision.attention.head_count", Value::of(2U)},
                                         {".vision.image_size", Value::of(72U)},
                                         {".vision.patch_size", Value::of(6U)},
                                         {".mm.tokens_per_image", Value::of(36U)}}));
        check_answer(model.answer(image_question()), seeded.record.at("images"));
    }
    SECTION("Qwen3-VL") {
        const SeededCase seeded("qwen3_vl");
        Answering model(
            as_ollamas_file(seeded,
                            {{"model.visual", "v"},
                             {"patch_embed.proj", "patch_embed"},
                             {"blocks", "blk"},
                             {"attn.qkv", "attn_qkv"},
                             {"attn.proj", "attn_out"},
                             {"deepstack_merger_list", "deepstack_merger"}},
                            {{".vision.block_count", Value::of(3U)},
                             {".vision.embedding_length", Value::of(16U)},
                             {".vision.attention.head_count", Value::of(2U)},
                             {".vision.patch_size", Value::of(4U)},
                             {".vision.shortest_edge", Value::of(3072U)},
                             {".vision.longest_edge", Value::of(3072U)},
                             {".vision.image_mean", Value::of(std::vector{0.4f, 0.5f, 0.6f})},
                             {".vision.image_std", Value::of(std::vector{0.3f, 0.4f, 0.5f})},
                             {".vision.deepstack_visual_indexes", Value::of(std::vector{1, 2})}}));
        check_answer(model.answer(image_question()), seeded.record.at("images"));
    }
}

TEST_CASE("an image is encoded once, and two images never share a prefix") {
    const SeededCase seeded("gemma3");
    Answering model(seeded.with_tower());
    const TowerRunner &tower = *model.engine.tower();
    const Answered first = model.answer(image_question());
    CHECK(tower.encoded_tiles() == 2);

    const std::vector<ChatMessage> later = {image_question(), {"assistant", "A"}, {"user", "Why?"}};
    CHECK(model.answer({model.request(later)})[0].usage.cached_tokens + 8 >=
          first.usage.prompt_tokens);

    // These have the same tokens, so only their images tell them apart.
    const Request swapped = model.request({image_question("tall.png", "wide.png")});
    REQUIRE(swapped.prompt.tokens == model.request({image_question()}).prompt.tokens);
    const Answered other = model.answer({swapped})[0];
    CHECK(other.usage.cached_tokens <= std::string("user:See\n\n").size() + 1);
    CHECK(other.tokens[0].sampled.logprob != first.tokens[0].sampled.logprob);
    CHECK(tower.encoded_tiles() == 2);

    // Another scope cannot tell by the time that these images were seen.
    model.answer({model.request({image_question()}, "other key")});
    CHECK(tower.encoded_tiles() == 4);
}

TEST_CASE("a model with a tower keeps the graph of plain text for text") {
    const SeededCase seeded("qwen3_vl");
    const Graph plain = build_model_graph(load_model(seeded.folder.path()), 1).graph;
    const Graph both = build_model_graph(seeded.with_tower(), 1).graph;
    REQUIRE(both.subgraphs.size() == 2);
    CHECK(both.subgraphs[0].inputs.empty());
    REQUIRE(both.subgraphs[1].first_value == plain.values.size());
    CHECK(std::memcmp(both.nodes.data(), plain.nodes.data(),
                      plain.nodes.size() * sizeof(bp_node)) == 0);
}

TEST_CASE("templates get images in the form that they know") {
    const SeededCase seeded("qwen3_vl");
    const auto prompt_with = [&](const char *source, ChatMessage message) {
        const OpenedModel opened(seeded.with_tower(), source);
        return opened.chat_template().apply({std::move(message)});
    };
    const std::string image = "<|vision_start|><|image_pad|><|vision_end|>";
    const char *text_only = "{% for m in messages %}[{{ m.content + '!' }}]{% endfor %}";
    CHECK(prompt_with(text_only, image_question()).text ==
          "[See" + image + "and" + image + "Which?!]");

    const char *parts_only = "{% for m in messages %}{% for part in m.content %}"
                             "{% if part['type'] == 'text' %}({{ part.text }}){% endif %}"
                             "{% endfor %}{% endfor %}";
    CHECK(prompt_with(parts_only, {"user", "Hello"}).text == "(Hello)");

    // A message that spells a marker makes no image.
    ChatMessage forging = image_question();
    forging.content += image + "\x1a";
    const TextPrompt forged = prompt_with(text_only, forging);
    CHECK(forged.images.tiles.size() == 2);
    CHECK(forged.tokens.size() ==
          prompt_with(text_only, image_question()).tokens.size() + image.size() + 1);
}

TEST_CASE("a model whose own tower cannot be used runs as text, and says why") {
    const SeededCase seeded("smolvlm");
    write_folder_without_weights(read_file(seeded.folder / "config.json"), seeded.folder.path());
    const Model model = seeded.with_tower();
    CHECK_FALSE(model.tower);
    CHECK_THAT(model.summary(), has_text("it runs as text") && has_text("needs the token <image>"));
    CHECK_THROWS_WITH(seeded.with_tower(fixture_path("files/mmproj-smolvlm.gguf")),
                      has_text("needs the token <image>"));
}

TEST_CASE("images that cannot be used are refused with their cause") {
    const SeededCase seeded("smolvlm");
    const OpenedModel opened(seeded.with_tower());
    CHECK_THROWS_WITH(
        OpenedModel(load_model(seeded.folder.path())).chat_template().apply({image_question()}),
        has_text("wide.png: the model has no tower") && has_text("--mmproj"));
    CHECK_THROWS_AS(opened.chat_template().apply({image_question()}, {}, 100), PromptTooLong);

    ChatMessage album = image_question();
    album.images.resize(101, album.images.back());
    CHECK_THROWS_WITH(opened.chat_template().apply({album}), has_text("101 images, and the limit"));

    const Path foreign = fixture_path("files/everywhere.gguf");
    CHECK_THROWS_WITH(seeded.with_tower(foreign), has_text("this is no projector"));
    Model narrow = load_model(seeded.folder.path());
    narrow.metadata.set("llama.embedding_length", 32U);
    CHECK_THROWS_WITH(attach_tower(narrow, fixture_path("files/mmproj-smolvlm.gguf")),
                      has_text("gives rows of 64, and the model takes 32"));
}

} // namespace backplane::test
