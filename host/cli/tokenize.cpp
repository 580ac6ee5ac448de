#include <fmt/format.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "console.hpp"
#include "json_output.hpp"
#include "model_options.hpp"
#include "prompt_options.hpp"
#include "tokenizer.hpp"

namespace backplane {

void tokenize_command(CommandLine &line) {
    CommonOptions common(line);
    ModelOptions model(line, common);
    PromptOptions prompt(line);
    bool no_bos = false;
    bool no_parse_special = false;
    line.flag("--no-bos", no_bos, "Add no BOS or EOS token, even if the model wants one");
    line.flag("--no-parse-special", no_parse_special, "Take the names of control tokens as text");
    line.parse();

    const std::string text = prompt.read();
    const Tokenizer tokenizer(model.load().metadata);
    const std::vector<int32_t> tokens = tokenizer.encode(
        text, {.add_bos = !no_bos, .parse_special = !no_parse_special, .add_eos = !no_bos});

    if (common.json) {
        Json pieces = Json::array();
        for (const int32_t token : tokens) {
            pieces.push_back(tokenizer.spelling(token));
        }
        print_json({{"tokens", tokens}, {"pieces", std::move(pieces)}});
    } else {
        for (const int32_t token : tokens) {
            const std::string quoted = fmt::format("{:?}", tokenizer.spelling(token));
            fmt::print("{:>6} {}\n", token, escape_controls(quoted));
        }
    }
}

} // namespace backplane
