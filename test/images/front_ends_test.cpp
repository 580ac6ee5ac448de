// Images and adapters through `chat`, the server and the library.
#include "backplane/backplane.h"
#include "host_runs.hpp"
#include "seeded_cases.hpp"

namespace backplane::test {
namespace {

RunResult run_on_cpu(std::vector<std::string> arguments) {
    arguments.insert(arguments.end(), {"--device", "none", "-t", "1", "--temp", "0", "-n", "1"});
    return run_host(arguments);
}

// Checks the first step of what `--json --logprobs 288` has printed.
void check_printed(const RunResult &run, const Json &expected) {
    INFO(run.err);
    REQUIRE(run.status == 0);
    const Json printed = Json::parse(run.out);
    CHECK(printed.at("prompt_tokens").size() == expected.at("prompt_tokens"));
    const Json &best = expected.at("steps")[0][0];
    const Json &all = printed.at("logprobs")[0];
    const auto own =
        std::ranges::find_if(all, [&](const Json &top) { return top["id"] == best[0]; });
    REQUIRE(own != all.end());
    CHECK_THAT(own->at("logprob").get<double>(), WithinAbs(best[1].get<double>(), 2e-2));
}

struct LibraryModel {
    LibraryModel(const std::string &path, bp_model_options options) {
        options.struct_size = sizeof options;
        options.devices = "none";
        options.threads = 1;
        const bp_runtime_options only_cpu{sizeof only_cpu, BP_KIND_CPU};
        REQUIRE(bp_runtime_open(&only_cpu, &runtime, &error) == BP_OK);
        REQUIRE(bp_model_load(runtime, path.c_str(), &options, &model, &error) == BP_OK);
    }
    ~LibraryModel() {
        bp_model_free(model);
        bp_runtime_free(runtime);
    }
    LibraryModel(const LibraryModel &) = delete;
    LibraryModel &operator=(const LibraryModel &) = delete;

    void check(const ChatMessage &question, const float *scales, const Json &expected) {
        std::vector<bp_image> images;
        for (const ChatImage &image : question.images) {
            images.push_back({image.file->data(), image.file->size(), 0, image.offset});
        }
        const bp_message message{"user", question.content.c_str()};
        const bp_chat chat{
            .struct_size = sizeof chat,
            .messages = {&message, 1, sizeof message},
            .images = {images.data(), static_cast<uint32_t>(images.size()), sizeof(bp_image)}};
        bp_tokens *tokens = nullptr;
        REQUIRE(bp_apply_chat_template(model, &chat, &tokens, &error) == BP_OK);
        CHECK(tokens->count == expected.at("prompt_tokens"));

        std::map<int32_t, float> logprobs;
        const auto keep = [](void *context, const bp_chunk *chunk) {
            for (uint32_t rank = 0; rank < chunk->top_count; ++rank) {
                static_cast<std::map<int32_t, float> *>(context)->emplace(
                    chunk->top_tokens[rank], chunk->top_logprobs[rank]);
            }
            return true;
        };
        const bp_request request{.struct_size = sizeof request,
                                 .prompt = tokens->ids,
                                 .prompt_count = tokens->count,
                                 .on_chunk = keep,
                                 .context = &logprobs,
                                 .max_tokens = 1,
                                 .top_logprobs = 288,
                                 .images = tokens->images,
                                 .adapter_scales = scales};
        CHECK(bp_generate(model, &request, nullptr, &error) == BP_OK);
        bp_tokens_free(tokens);
        const Json &best = expected.at("steps")[0][0];
        CHECK_THAT(logprobs[best[0]], WithinAbs(best[1].get<double>(), 2e-2));
    }

    bp_runtime *runtime = nullptr;
    bp_model *model = nullptr;
    bp_error error{};
};

} // namespace

TEST_CASE("chat puts the files of --image before its message") {
    const SeededCase seeded("qwen3_vl");
    const ChatMessage question{
        .role = "user", .content = "Which?", .images = {picture("wide.png"), picture("tall.png")}};
    const Answered answer = Answering(seeded.with_tower()).answer(question);
    const ScoredToken first = answer.tokens[0].sampled;
    const Json expected = {
        {"prompt_tokens", answer.usage.prompt_tokens},
        {"steps", Json::array({Json::array({Json::array({first.id, first.logprob})})})}};

    const auto chat_with = [&](std::vector<std::string> more) {
        more.insert(more.begin(), {"chat", "-m", seeded.folder.path(), "-p", "Which?", "--json",
                                   "--logprobs", "288", "--image", fixture_path("files/wide.png"),
                                   "--image", fixture_path("files/tall.png")});
        return run_on_cpu(more);
    };
    check_printed(chat_with({}), expected);
    check_printed(chat_with({"--mmproj", fixture_path("files/mmproj-qwen3_vl.gguf"),
                             "--image-max-tokens", "48"}),
                  expected);
    CHECK_THAT(chat_with({"--no-mmproj"}).err, has_text("wide.png: the model has no tower"));
    CHECK_THAT(chat_with({"--image", fixture_path("cases.json")}).err,
               has_text("cases.json: it is not an image"));
}

TEST_CASE("the flags --lora and --lora-scaled apply an adapter") {
    const SeededCase seeded("llama");
    const std::string adapter = seeded.adapter("everywhere");
    const auto chat_with = [&](const char *flag, const std::string &value) {
        return run_on_cpu({"chat", "-m", seeded.folder.path(), "-p", text_question().content,
                           "--json", "--logprobs", "288", flag, value});
    };
    const Json &expected = seeded.record.at("everywhere");
    check_printed(chat_with("--lora", adapter), expected);
    check_printed(chat_with("--lora-scaled", adapter + ":0.25," + adapter + ":0.25"),
                  expected.at("halved"));
    check_printed(chat_with("--lora-scaled", adapter + ":0"), seeded.record);
    CHECK_THAT(chat_with("--lora-scaled", "adapter.gguf").err, has_text("PATH:0.5"));
}

TEST_CASE("the library takes images and adapters") {
    const SeededCase seeing("gemma3");
    LibraryModel(seeing.folder.path(), {})
        .check(image_question(), nullptr, seeing.record.at("images"));

    const SeededCase seeded("llama");
    const std::string path = seeded.adapter("everywhere");
    const bp_adapter adapter{path.c_str(), 1};
    LibraryModel adapted(seeded.folder.path(), {.adapters = {&adapter, 1, sizeof adapter}});
    adapted.check(text_question(), nullptr, seeded.record.at("everywhere"));
    const float off = 0;
    adapted.check(text_question(), &off, seeded.record);
}

TEST_CASE("every protocol takes images, and a request picks its adapter") {
    SKIP_ON_WINDOWS("the server's tests are Python scripts for POSIX");
    const SeededCase seeing("gemma3");
    const SeededCase seeded("llama");
    const RunResult run =
        run_program({BACKPLANE_PYTHON, fixture_path("../server/images_test.py")},
                    {.environment = {{"BUILD_DIRECTORY", build_path("")},
                                     {"PYTHONDONTWRITEBYTECODE", "1"},
                                     {"MODEL_WITH_TOWER", seeing.folder.path()},
                                     {"MODEL_WITH_ADAPTERS",
                                      seeded.adapter("everywhere").parent_path().string()},
                                     {"OTHER_ADAPTER", seeded.adapter("stabilized")}}});
    INFO(run.err);
    CHECK(run.status == 0);
}

} // namespace backplane::test
