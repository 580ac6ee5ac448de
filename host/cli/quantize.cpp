#include <algorithm>
#include <cctype>
#include <thread>

#include <fmt/core.h>

#include "commands.hpp"
#include "common_options.hpp"
#include "json_output.hpp"
#include "progress_bar.hpp"
#include "quantizer.hpp"

namespace backplane {
namespace {

bp_type parse_type(const std::string &name) {
    for (const bp_type type : {BP_TYPE_F16, BP_TYPE_Q8_0, BP_TYPE_Q4_0}) {
        if (std::ranges::equal(name, std::string_view(bp_traits(type).name), {},
                               [](unsigned char c) { return std::tolower(c); })) {
            return type;
        }
    }
    throw UsageError(fmt::format("cannot write the type '{}'; choose F16, Q8_0 or Q4_0", name));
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
    line.positional("TYPE", type, "F16, Q8_0 or Q4_0");
    line.flag("--pure", options.pure, "Give the output matrix Q4_0 too, and not Q8_0");
    line.option("-t,--threads", "N", threads, "Threads to use (default: one for each processor)");
    line.parse();

    options.type = parse_type(type);
    options.threads = threads.value_or(common.settings.count("threads"));
    if (options.threads == 0) {
        options.threads = std::thread::hardware_concurrency();
    }
    const Model model = load_model(input, {.map = false});
    {
        ProgressBar bar(output.filename().string());
        options.progress = [&](uint64_t done, uint64_t total) { bar.update(done, total); };
        quantize(model, output, options);
    }

    const uint64_t bytes = std::filesystem::file_size(output);
    const char *type_name = bp_traits(options.type).name;
    if (common.json) {
        print_json({{"path", output.string()}, {"type", type_name}, {"bytes", bytes}});
    } else {
        fmt::print("{}: {}, {:.1f} MB\n", output.string(), type_name,
                   static_cast<double>(bytes) / 1e6);
    }
}

} // namespace backplane
