// The models of cases.json as folders, and the answers that record.py has kept for them.
#pragma once

#include <cstdlib>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "additions.hpp"
#include "loaded_model.hpp"
#include "seeded_model.hpp"
#include "test_devices.hpp"
#include "testing.hpp"
#include "towers/attach.hpp"

namespace backplane::test {

using Json = nlohmann::json;

inline Path fixture_path(std::string_view name) {
    const char *moved = std::getenv("BACKPLANE_TEST_IMAGES");
    return Path(std::filesystem::path(moved ? moved : BACKPLANE_TEST_IMAGES) / name);
}

inline const Json &all_cases() {
    static const Json cases = Json::parse(read_file(fixture_path("cases.json")));
    return cases;
}

inline const Json &recorded(const std::string &name) {
    static const Json all = Json::parse(read_file(fixture_path("recorded.json")));
    return all.at(name);
}

inline std::vector<SeededTensor> tensors_in(const Json &record) {
    std::vector<SeededTensor> tensors;
    for (const Json &row : record.at("tensors")) {
        for (const int layer : row[4]) {
            std::string name = row[0];
            if (const size_t star = name.find('*'); star != std::string::npos) {
                name.replace(star, 1, std::to_string(layer));
            }
            tensors.push_back({name, row[1], row[2], row[3]});
        }
    }
    return tensors;
}

struct SeededCase {
    explicit SeededCase(const std::string &case_name)
        : name(case_name), settings(all_cases().at("cases").at(name)), record(recorded(name)) {
        Json config = settings.at("config");
        Json &text = config.contains("text_config") ? config["text_config"] : config;
        text.insert(all_cases().at("text").begin(), all_cases().at("text").end());
        write_folder_without_weights(config.dump(), folder.path());
        write_seeded_weights(tensors_in(record), folder / "model.safetensors", 1);

        Json tokenizer = Json::parse(read_file(folder / "tokenizer.json"));
        tokenizer["model"]["merges"] = Json::array(); // so that each byte is a token
        Json &added = tokenizer["added_tokens"];
        for (const Json &marker : all_cases().at("markers")) {
            Json token = added.back();
            token["id"] = token["id"].get<int>() + 1;
            token["content"] = marker;
            added.push_back(token);
        }
        write_file(folder / "tokenizer.json", tokenizer.dump());
        write_file(folder / "preprocessor_config.json",
                   settings.value("processor", Json::object()).dump());
        write_file(folder / "chat_template.jinja",
                   "{% for m in messages %}{{ m.role }}:{% if m.content is string %}"
                   "{{ m.content }}{% else %}{% for part in m.content %}"
                   "{{ part.text if part.type == 'text' else '" +
                       settings.value("placeholder", "") +
                       "' }}{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}bot:");
    }

    Model with_tower(const std::filesystem::path &projector = {}) const {
        Model model = load_model(folder.path());
        attach_tower(model, projector, {}, projector.empty() ? 0 : settings.value("max_tokens", 0));
        return model;
    }

    // Writes that adapter as PEFT saves it, and returns its folder.
    Path adapter(const std::string &adapter_name) const {
        Path path = folder / adapter_name;
        if (std::filesystem::exists(path)) { // Windows cannot replace a file that is in use.
            return path;
        }
        write_file(path / "adapter_config.json", settings.at("adapters").at(adapter_name).dump());
        write_seeded_weights(tensors_in(record.at(adapter_name)),
                             path / "adapter_model.safetensors", 1);
        return path;
    }

    std::string name;
    const Json &settings;
    const Json &record;
    TemporaryDirectory folder;
};

inline ChatImage picture(const std::string &name, size_t offset = 0) {
    return {offset, std::make_shared<const std::string>(read_file(fixture_path("files/" + name))),
            name};
}

// These are the prompts of record.py.
inline ChatMessage text_question() {
    return {"user", "Say which of all these words is new."};
}

inline ChatMessage image_question(const char *first = "wide.png", const char *second = "tall.png") {
    return {.role = "user",
            .content = "SeeandWhich?",
            .images = {picture(first, 3), picture(second, 6)}};
}

struct Answered {
    std::vector<Token> tokens;
    Usage usage;
};

// A model that answers on the device that BACKPLANE_TEST_DEVICE names, or else on a mock GPU, where
// steps run ahead.
struct Answering {
    explicit Answering(Model model, uint32_t batch = 0)
        : opened(std::move(model)), engine(opened.model(), devices(),
                                           {.batch = batch,
                                            .sequences = 4,
                                            .candidates = BP_MAX_TOP_K,
                                            .threads = 1,
                                            .shares_cache = true,
                                            .cache_tokens = 4096}) {}

    static const std::vector<Device> &devices() {
        static const std::vector<Device> chosen = [] {
            if (const char *id = std::getenv("BACKPLANE_TEST_DEVICE")) {
                static const Registry registry(Settings(), {});
                return choose_devices(registry, id);
            }
            static const TestDevices mock;
            return mock.gpus();
        }();
        return chosen;
    }

    // The answer is four bytes, each with the log-probabilities of all tokens.
    Request request(const std::vector<ChatMessage> &messages, const std::string &scope = {}) const {
        Request result =
            opened.chat_request({.max_tokens = 4, .cache_scope = scope, .logprobs = 288}, messages,
                                {.cache_scope = scope});
        result.sampling.temperature = 0;
        for (int32_t token = 257; token < 288; ++token) {
            result.sampling.banned.push_back(token);
        }
        return result;
    }

    // The requests arrive together.
    std::vector<Answered> answer(const std::vector<Request> &requests) {
        std::vector<Answered> answers(requests.size());
        size_t finished = 0;
        std::exception_ptr error;
        loaded.submit(requests, 1, [&](size_t index, Event event) {
            if (const auto *end = std::get_if<Finished>(&event)) {
                answers[index].usage = end->usage;
                error = end->error ? end->error : error;
                ++finished;
            } else {
                answers[index].tokens.push_back(std::get<Token>(event));
            }
            return true;
        });
        loaded.queue().work_until([&] { return finished == requests.size(); });
        if (error) {
            std::rethrow_exception(error);
        }
        return answers;
    }

    Answered answer(const ChatMessage &question) { return answer({request({question})}).front(); }

    OpenedModel opened;
    Engine engine;
    LoadedModel loaded{opened, engine};
};

// Logits are of size 1, and the layers of a tower and a model add their errors in squares. An
// answer may leave the recorded one only where two tokens are that close.
inline void check_answer(const Answered &answer, const Json &expected,
                         double tolerance = 4 * BP_TOLERANCE_FLOAT_MATMUL) {
    CHECK(answer.usage.prompt_tokens == expected.at("prompt_tokens"));
    const Json &steps = expected.at("steps");
    REQUIRE(answer.tokens.size() == steps.size());
    for (size_t step = 0; step < steps.size(); ++step) {
        const Token &token = answer.tokens[step];
        double squares = 0;
        for (const Json &best : steps[step]) {
            const auto own = std::ranges::find(token.top, best[0].get<int>(), &ScoredToken::id);
            squares += std::pow(own->logprob - best[1].get<double>(), 2);
        }
        INFO("step " << step);
        REQUIRE(std::sqrt(squares / static_cast<double>(steps[step].size())) < tolerance);
        if (token.sampled.id != steps[step][0][0]) {
            REQUIRE(steps[step][0][1].get<double>() - token.sampled.logprob < 2 * tolerance);
            return;
        }
    }
}

} // namespace backplane::test
