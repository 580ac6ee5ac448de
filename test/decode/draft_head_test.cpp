// Draft heads. What their references propose is in test/models/draft_heads.json.
#include <nlohmann/json.hpp>

#include "additions.hpp"
#include "draft_heads.hpp"
#include "head_folders.hpp"
#include "seeded_heads.hpp"
#include "steady_drafter.hpp"
#include "tiny_engine.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

const nlohmann::json &recorded_heads() {
    static const nlohmann::json all = nlohmann::json::parse(read_file(BACKPLANE_DRAFT_HEADS));
    return all;
}

// Allows only the next token of a text.
class Dictation final : public Constraint {
public:
    Dictation(std::span<const int32_t> rest, uint32_t vocabulary_size)
        : rest_(rest), mask_(vocabulary_size / 32 + 1) {}

    std::span<const uint32_t> mask() override {
        std::ranges::fill(mask_, 0);
        mask_[rest_[0] / 32] = 1U << rest_[0] % 32;
        return mask_;
    }

    void accept(int32_t /*token*/) override { rest_ = rest_.subspan(1); }

private:
    std::span<const int32_t> rest_;
    std::vector<uint32_t> mask_;
};

struct HeadCase : TestDevices {
    explicit HeadCase(const std::string &name)
        : text(recorded_heads().at(name).at("text").get<Tokens>()),
          drafts(recorded_heads().at(name).at("drafts").get<std::vector<Tokens>>()),
          firm(recorded_heads().at(name).at("firm").get<std::vector<ptrdiff_t>>()) {
        write_head_case(name, folder.path());
        model = load_model(folder / "model");
        if (std::filesystem::exists(folder / "head.gguf")) {
            model.draft_head = std::make_shared<Model>(load_draft_head(folder / "head.gguf", {}));
        }
    }

    static EngineOptions options() {
        return {.context = 512,
                .batch = 48,
                .sequences = 2,
                .predictions = 8,
                .threads = 1,
                .speculation = Speculation::anywhere};
    }

    // BACKPLANE_TEST_REAL_GPU may name a device such as cuda0, which then stands in for the mock.
    std::vector<Device> gpu() {
        const char *name = std::getenv("BACKPLANE_TEST_REAL_GPU");
        if (!name) {
            return gpus();
        }
        real.emplace(Settings(),
                     RegistryOptions{.directories = {plugin_path("cpu-baseline").parent_path()}});
        return choose_devices(*real, name);
    }

    // Dictates the text from prompts of these lengths, and compares each draft with the record.
    void check_drafts(Engine &engine, std::initializer_list<size_t> prompt_lengths,
                      size_t first_drafted = 0) const {
        REQUIRE(engine.head());
        size_t compared = 0;
        const auto compare = [&](const Draft &draft) {
            const size_t length = draft.text.tokens.size();
            const size_t index = length + drafts.size() - text.size();
            const Tokens &expected = drafts.at(index);
            const auto count =
                std::min(real ? firm.at(index) : std::ssize(expected), std::ssize(draft.tokens));
            CAPTURE(length);
            CHECK(Tokens(draft.tokens.begin(), draft.tokens.begin() + count) ==
                  Tokens(expected.begin(), expected.begin() + count));
            compared += count;
        };
        TestScheduler scheduler(engine, {}, std::chrono::steady_clock::now,
                                std::make_unique<SteadyDrafter>(engine, 3, first_drafted, compare));
        for (const size_t length : prompt_lengths) {
            GenerationRequest request{.prompt = Tokens(text.begin(), text.begin() + length),
                                      .sampling = {.temperature = 0},
                                      .on_token = [](int32_t, const Prediction &) { return true; }};
            request.max_tokens = text.size() - length;
            request.cache_scope = std::to_string(length);
            request.constraint = std::make_unique<Dictation>(std::span(text).subspan(length),
                                                             engine.vocabulary_size());
            scheduler.add(std::move(request));
        }
        scheduler.drain();
        const size_t drafted_length =
            text.size() - std::max(first_drafted, std::max(prompt_lengths));
        CHECK(compared > drafted_length / (real ? 4 : 2));
        CHECK(scheduler.load().accepted_tokens > drafted_length / 8);
    }

    Tokens text;
    std::vector<Tokens> drafts;  // for each of its last lengths
    std::vector<ptrdiff_t> firm; // how much of each a real card's rounding must not change
    TemporaryDirectory folder;
    Model model;
    std::optional<Registry> real;
};

std::vector<std::string> head_case_names() {
    std::vector<std::string> names;
    for (const auto &entry : recorded_heads().items()) {
        names.push_back(entry.key());
    }
    return names;
}

Tokens sampled_answer(Engine &engine, const Tokens &prompt, Outcome &outcome) {
    Tokens tokens;
    TestScheduler scheduler(engine, {}, [&] {
        return std::chrono::steady_clock::time_point(std::chrono::milliseconds(tokens.size()));
    });
    outcome = scheduler.generate({.prompt = prompt,
                                  .sampling = {.seed = 5},
                                  .on_token = [&](int32_t token, const Prediction &) {
                                      tokens.push_back(token);
                                      return tokens.size() < 300;
                                  }});
    return tokens;
}

} // namespace

TEST_CASE("each kind of head proposes what its reference does") {
    const std::string name = GENERATE(from_range(head_case_names()));
    CAPTURE(name);
    HeadCase seeded(name);
    Engine engine(seeded.model, GENERATE(false, true) ? seeded.gpu() : seeded.cpu(),
                  HeadCase::options());
    SECTION("from the first token on") {
        seeded.check_drafts(engine, {60});
    }
    SECTION("for two answers at once") {
        seeded.check_drafts(engine, {61, 130});
    }
    SECTION("after it has not drafted for long") {
        seeded.check_drafts(engine, {60}, 193);
    }
}

TEST_CASE("a head drafts in a model that is split between devices") {
    HeadCase seeded(GENERATE("mtp for glm4_moe", "mtp for qwen4_exp", "assistant for gemma4",
                             "eagle3 for qwen2"));
    EngineOptions options = HeadCase::options();
    options.gpu_layers = GENERATE(1, 3);
    Engine engine(seeded.model, seeded.gpu(), options);
    seeded.check_drafts(engine, {100});
}

TEST_CASE("a head is used by default, and changes no token") {
    size_t drafted = 0;
    for (const char *name : {"mtp for qwen3_5", "assistant for gemma4", "eagle3 for qwen2"}) {
        const HeadCase seeded(name);
        EngineOptions options = HeadCase::options();
        options.looks_up_prompts = false;
        Engine drafting(seeded.model, seeded.cpu(), options);
        CHECK_THAT(drafting.summary(), has_text("with a draft head"));
        options.speculation = Speculation::off;
        Engine plain(seeded.model, seeded.cpu(), options);
        CHECK_FALSE(plain.head());

        const Tokens prompt(seeded.text.begin(), seeded.text.begin() + 40);
        Outcome outcome;
        const Tokens expected = sampled_answer(plain, prompt, outcome);
        CHECK(sampled_answer(drafting, prompt, outcome) == expected);
        drafted += outcome.drafted_tokens;
    }
    CHECK(drafted > 0);
    CHECK(drafted < 300); // since these heads are nearly always wrong
}

TEST_CASE("a head may be in the model's GGUF file or beside it") {
    HeadCase seeded(GENERATE("mtp for qwen3_5", "mtp for qwen4_exp"));
    const Model whole = with_head_inside(seeded.model);
    const std::filesystem::path path = seeded.folder / "tiny-F32.gguf";
    SECTION("in it") {
        write_gguf(whole, path);
    }
    SECTION("beside it") {
        write_gguf(seeded.model, path);
        write_gguf(*seeded.model.draft_head, seeded.folder / "mtp-tiny-F32.gguf");
        CHECK_THROWS_WITH(build_model_graph(load_model(seeded.folder / "mtp-tiny-F32.gguf"), 1),
                          has_text("only drafts for another model"));
    }
    Model model = load_model(path);
    attach_draft_head(model, {});
    Engine engine(model, seeded.cpu(), HeadCase::options());
    seeded.check_drafts(engine, {150});
}

TEST_CASE("an assistant or an EAGLE-3 may be a folder") {
    const std::string name = GENERATE("assistant for gemma4", "assistant for gemma4_moe",
                                      "eagle3 for qwen2", "eagle3.1 for llama_linear");
    CAPTURE(name);
    HeadCase seeded(name);
    write_head_folder(name, seeded.folder.path());
    seeded.model.draft_head = std::make_shared<Model>(load_draft_head(seeded.folder / "head", {}));
    CHECK(is_draft_head(*seeded.model.draft_head));
    CHECK_THROWS_WITH(load_model(seeded.folder / "head"), has_text("only drafts for another"));
    Engine engine(seeded.model, seeded.cpu(), HeadCase::options());
    seeded.check_drafts(engine, {120});
}

TEST_CASE("the folder of an EAGLE-3 names the layers that it reads, or takes the usual ones") {
    const std::string name = "eagle3 for qwen2"; // of four layers
    const HeadCase seeded(name);
    write_head_folder(name, seeded.folder.path());
    const std::filesystem::path path = seeded.folder / "head/config.json";
    nlohmann::json config = nlohmann::json::parse(read_file(path));
    config.erase("eagle_aux_hidden_state_layer_ids");
    const auto tapped_layers = [&] {
        write_file(path, config.dump());
        return build_draft_head(load_draft_head(path.parent_path(), {}), seeded.model,
                                build_model_graph(seeded.model, 1), 1, 0)
            .tapped_layers;
    };
    CHECK(tapped_layers() == std::vector<uint32_t>{2, 2, 1});
    config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] = {0, 1, 2};
    CHECK(tapped_layers() == std::vector<uint32_t>{1, 2, 3});
    config["norm_output"] = true;
    CHECK_THROWS_WITH(tapped_layers(), has_text("norm_output"));
}

TEST_CASE("a head that does not fit is an error only where it was asked for") {
    HeadCase qwen("mtp for qwen3_5");
    const HeadCase gemma("assistant for gemma4");
    EngineOptions options = HeadCase::options();
    qwen.model.draft_head = gemma.model.draft_head;
    CHECK_FALSE(Engine(qwen.model, qwen.cpu(), options).head());
    options.draft_head = gemma.model.draft_head.get();
    CHECK_THROWS_WITH(Engine(qwen.model, qwen.cpu(), options),
                      has_text("cannot draft for") && has_text("only for Gemma 4"));

    write_gguf(gemma.model, qwen.folder / "g.gguf");
    write_file(qwen.folder / "mtp-g.gguf", "GGUF");
    Model model = load_model(qwen.folder / "g.gguf");
    attach_draft_head(model, {});
    CHECK_THAT(model.summary(), has_text("without its draft head"));
}

TEST_CASE("a head's file is known by its name") {
    const std::vector<std::string> files = {"eagle3-a-8b-Q8_0.gguf",   "mtp-a-8b-BF16.gguf",
                                            "mtp-a-8b-Q8_0.gguf",      "mtp-a-70b-Q8_0.gguf",
                                            "MTP/b-Q8_0.gguf",         "dflash-c-Q8_0.gguf",
                                            "c-MTP-Q4_K_M.gguf",       "eagle3-e.gguf",
                                            "d-it-assistant-F16.gguf", "f-assistant-Q8_0.gguf"};
    CHECK(draft_head_for("a-8B-UD-Q4_K_XL.gguf", files) == "mtp-a-8b-Q8_0.gguf");
    CHECK(draft_head_for("Q4_0/b-Q4_0-00001-of-00002.gguf", files) == "MTP/b-Q8_0.gguf");
    CHECK(draft_head_for("d-it-Q4_0.gguf", files) == "d-it-assistant-F16.gguf");
    CHECK(draft_head_for("e.gguf", files) == "eagle3-e.gguf");
    for (const char *model :
         {"a-3b-Q4_0.gguf", "c-Q4_0.gguf", "f-assistant-Q4_0.gguf", "mtp-a-8b-BF16.gguf", ""}) {
        CHECK(draft_head_for(model, files).empty());
    }
}
