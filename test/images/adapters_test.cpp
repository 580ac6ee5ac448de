#include "adapter.hpp"
#include "backplane/fusion.hpp"
#include "quantizer.hpp"
#include "seeded_cases.hpp"
#include "tiny_model.hpp"

namespace backplane::test {
namespace {

Model adapted(const std::filesystem::path &base, const std::filesystem::path &adapter,
              float scale = 1) {
    Model model = load_model(base);
    attach_adapter(model, adapter, scale);
    return model;
}

} // namespace

TEST_CASE("a PEFT folder gives PEFT's answer, on a folder and on a GGUF file", "[devices]") {
    using Names = std::pair<const char *, const char *>;
    const auto [name, adapter] =
        GENERATE(Names("llama", "everywhere"), Names("llama", "stabilized"),
                 Names("phi3", "joined"), Names("qwen3_5_text", "recurrent"));
    INFO(name << " with " << adapter);
    const SeededCase seeded(name);
    const Json &expected = seeded.record.at(adapter);
    Answering whole(adapted(seeded.folder.path(), seeded.adapter(adapter)));
    check_answer(whole.answer(text_question()), expected);
    CHECK(whole.engine.device_ids() == std::vector{Answering::devices().front().id});

    write_gguf(load_model(seeded.folder.path()), seeded.folder / "base.gguf");
    Answering halved(adapted(seeded.folder / "base.gguf", seeded.adapter(adapter), 0.5f), 7);
    check_answer(halved.answer(text_question()), expected.at("halved"));
}

TEST_CASE("a PEFT folder follows the order of the value heads in Qwen3.8-Flash-Next too") {
    const SeededCase seeded("qwen3_5_text");
    const Path adapter = seeded.adapter("recurrent");
    Model successor = load_model(seeded.folder.path());
    successor.metadata.set("general.architecture", "qwen4exp");
    for (const std::string key : {"time_step_rank", "group_count", "inner_size"}) {
        successor.metadata.set("qwen4exp.ssm." + key,
                               successor.metadata.get<uint32_t>("qwen35.ssm." + key));
    }
    attach_adapter(successor, adapter);

    const auto gate_update = [](const Model &model) {
        const Tensor &matrix = model.adapters.at(0)->updates.at("blk.0.attn_gate.weight").b;
        std::vector<uint8_t> bytes(matrix.byte_count());
        matrix.read(0, std::as_writable_bytes(std::span(bytes)));
        return bytes;
    };
    CHECK(gate_update(successor) == gate_update(adapted(seeded.folder.path(), adapter)));
}

TEST_CASE("the adapter that llama.cpp converts gives PEFT's answer on a quantized base",
          "[devices]") {
    const SeededCase seeded("llama");
    const Path adapter = fixture_path("files/everywhere.gguf");
    check_answer(Answering(adapted(seeded.folder.path(), adapter)).answer(text_question()),
                 seeded.record.at("everywhere"));

    // Both the weights and the activations are rounded to 8 bits.
    const Path quantized = seeded.folder / "q8_0.gguf";
    quantize(load_model(seeded.folder.path()), quantized, {.type = BP_TYPE_Q8_0});
    check_answer(Answering(adapted(quantized, adapter)).answer(text_question()),
                 seeded.record.at("everywhere"), 4 * BP_TOLERANCE_QUANTIZED_MATMUL);
}

TEST_CASE("requests with different adapters share steps, and never a prefix", "[devices]") {
    const SeededCase seeded("llama");
    Model both = adapted(seeded.folder.path(), seeded.adapter("everywhere"));
    attach_adapter(both, seeded.adapter("stabilized"), 0);
    both.switches_adapters = true;
    Answering model(std::move(both));

    const std::vector<std::pair<std::vector<float>, Json>> choices = {
        {{0, 0}, seeded.record},
        {{1, 0}, seeded.record.at("everywhere")},
        {{0, 1}, seeded.record.at("stabilized")},
        {{0.5, 0}, seeded.record.at("everywhere").at("halved")}};
    std::vector<Request> requests;
    for (const auto &[scales, expected] : choices) {
        requests.emplace_back(model.request({text_question()})).adapter_scales = scales;
    }
    const std::vector<Answered> together = model.answer(requests);
    CHECK(model.loaded.queue().status().load.steps == 4);
    for (size_t index = 0; index < choices.size(); ++index) {
        INFO("choice " << index);
        CHECK(together[index].usage.cached_tokens == 0);
        check_answer(together[index], choices[index].second);

        const Answered alone = model.answer({requests[index]})[0];
        CHECK(alone.usage.cached_tokens + 1 == alone.usage.prompt_tokens);
        check_answer(alone, choices[index].second);
    }
    check_answer(model.answer(text_question()), seeded.record.at("everywhere"));
}

TEST_CASE("an answer goes on rightly when others' adapters join its steps and leave them") {
    const SeededCase seeded("llama");
    Model switching = adapted(seeded.folder.path(), seeded.adapter("everywhere"));
    switching.switches_adapters = true;
    Answering model(std::move(switching), 40);
    std::vector requests(3, model.request({text_question()}));
    requests[0].adapter_scales = {0};
    requests[2].adapter_scales = {0};
    requests[2].cache_scope = "later";
    const std::vector<Answered> answers = model.answer(requests);
    check_answer(answers[0], seeded.record);
    check_answer(answers[1], seeded.record.at("everywhere"));
    check_answer(answers[2], seeded.record);
}

TEST_CASE("an adapter adds one phase to each of matmuls, and one for the gate") {
    const SeededCase seeded("phi3");
    const auto phases = [](const Model &model) {
        const ModelGraph built = build_model_graph(model, 1);
        CHECK(built.graph.inputs.empty());
        return plugin::fuse(built.graph.view()).size();
    };
    constexpr size_t layers = 3;
    CHECK(phases(adapted(seeded.folder.path(), seeded.adapter("joined"))) ==
          phases(load_model(seeded.folder.path())) + 5 * layers);
}

TEST_CASE("an adapter that cannot be applied is refused with its cause") {
    const SeededCase seeded("llama");
    const Path folder = seeded.adapter("everywhere");
    Model other = tiny_model();
    CHECK_THROWS_WITH(attach_adapter(other, folder), has_text("the model that it was trained on"));
    CHECK_THROWS_WITH(
        adapted(SeededCase("phi3").folder.path(), fixture_path("files/everywhere.gguf")),
        has_text("for the architecture 'llama', and the model's is 'phi3'"));
    CHECK_THROWS_WITH(adapted(seeded.folder.path(), fixture_path("files/mmproj-gemma3.gguf")),
                      has_text("not a LoRA adapter"));
    CHECK_THROWS_WITH(adapted(seeded.folder.path(), seeded.folder.path()),
                      has_text("has no adapter_config.json"));

    std::vector<SeededTensor> tensors = tensors_in(seeded.record.at("everywhere"));
    tensors.push_back({"base_model.model.model.norm.weight", {64}, 1, 0});
    write_seeded_weights(tensors, folder / "adapter_model.safetensors", 1);
    CHECK_THROWS_WITH(adapted(seeded.folder.path(), folder),
                      has_text("model.norm.weight") && has_text("merge it"));

    write_file(folder / "adapter_config.json", R"({"use_dora": true})");
    CHECK_THROWS_WITH(adapted(seeded.folder.path(), folder), has_text("use_dora"));
}

} // namespace backplane::test
