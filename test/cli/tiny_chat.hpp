// Runs `host chat` on a model of random weights.
#pragma once

#include <sstream>

#include "chat_model.hpp"
#include "host_runs.hpp"
#include "tokenizer.hpp"

namespace backplane::test {

using Json = nlohmann::json;

struct TinyChat {
    TinyChat() { write_gguf(model, directory / "chat.gguf"); }

    Words command(const Words &more) const {
        return joined(
            {"chat", "-m", directory / "chat.gguf", "--temp", "0", "-t", "1", "--device", "none"},
            more);
    }

    RunResult pipe(const std::string &input, const Words &more) const {
        return run_host(command(more), {.input = input});
    }

    std::vector<Json> turns(const std::string &input, const Words &more) const {
        const RunResult result = pipe(input, joined(more, {"--json"}));
        INFO(result.err);
        REQUIRE(result.status == 0);
        std::vector<Json> documents;
        for (std::istringstream stream(result.out); !(stream >> std::ws).eof();) {
            stream >> documents.emplace_back();
        }
        return documents;
    }

    std::string template_file(std::string_view source) const {
        write_file(directory / "template.jinja", source);
        return directory / "template.jinja";
    }

    std::string prompt_of(const Json &turn) const {
        std::string text;
        for (const int32_t token : turn.at("prompt_tokens")) {
            text += tokenizer.piece(token);
        }
        return text;
    }

    TemporaryDirectory directory;
    Model model = chat_model(65536);
    Tokenizer tokenizer{model.metadata};
};

} // namespace backplane::test
