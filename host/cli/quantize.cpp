#include <atomic>
#include <csignal>
#include <thread>

#include <fmt/format.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "json_output.hpp"
#include "log.hpp"
#include "pre_tokenizers.hpp"
#include "progress_bar.hpp"
#include "quantizer.hpp"
#include "recipes.hpp"
#include "terminal.hpp"
#include "words.hpp"

namespace backplane {
namespace {

std::string type_names() {
    std::string names;
    for (const Recipe &recipe : known_recipes()) {
        names += fmt::format("{}, ", recipe.name);
    }
    return names + "or copy";
}

// Returns null for `copy`.
const Recipe *parse_type(const std::string &text) {
    const std::string name = lower_case(text);
    if (name == "copy") {
        return nullptr;
    }
    for (const Recipe &recipe : known_recipes()) {
        if (name == lower_case(recipe.name) || name + "_m" == lower_case(recipe.name)) {
            return &recipe;
        }
    }
    throw UsageError(fmt::format("cannot write the type '{}'; choose {}", text, type_names()));
}

std::atomic<int> caught_signal = 0;

// Where the output needs a temporary name, a signal must wait until that is removed.
void quantize_until_interrupted(const Model &model, const std::filesystem::path &output,
                                QuantizeOptions options) {
    struct Interruption {};
    catch_ending_signals([](int caught) { caught_signal = caught; });
    try {
        ProgressBar bar(output.filename().string());
        options.progress = [&](uint64_t done, uint64_t total) {
            if (caught_signal != 0) {
                throw Interruption();
            }
            bar.update(done, total);
        };
        quantize(model, output, options);
    } catch (const Interruption &) {
        std::signal(caught_signal, SIG_DFL);
        std::raise(caught_signal);
    }
}

} // namespace

void quantize_command(CommandLine &line) {
    CommonOptions common(line);
    std::filesystem::path input;
    std::filesystem::path output;
    std::string type;
    std::optional<uint32_t> threads;
    QuantizeOptions options;
    line.positional("IN", input, "A model file, or a Hugging Face folder");
    line.positional("OUT", output, "The GGUF file to write");
    line.positional("TYPE", type, type_names().c_str());
    line.flag("--pure", options.pure, "Give no matrix a finer type than TYPE");
    line.option("-t,--threads", "N", threads, "Threads to use (default: one for each processor)");
    line.parse();

    const Recipe *recipe = parse_type(type);
    options.type = recipe ? std::optional(recipe->type) : std::nullopt;
    options.is_small = recipe && recipe->is_small;
    options.threads = threads.value_or(common.settings.count("threads"));
    if (options.threads == 0) {
        options.threads = std::thread::hardware_concurrency();
    }
    const Model model = load_model(input, {.map = false});
    log_verbose(model.summary());
    if (has_nameless_pre_tokenizer(model.metadata)) {
        log_warning("GGUF has no name for this model's pre-tokenizer, so programs other than this "
                    "one will cut its text differently");
    }
    quantize_until_interrupted(model, output, options);

    const uint64_t bytes = std::filesystem::file_size(output);
    const std::string type_name = recipe ? lower_case(recipe->name) : "copy";
    if (common.json) {
        print_json({{"path", output.string()}, {"type", type_name}, {"bytes", bytes}});
    } else {
        fmt::print("{}: {}, {:.1f} MB\n", output.string(), type_name,
                   static_cast<double>(bytes) / 1e6);
    }
}

} // namespace backplane
