// host perplexity, by llama.cpp's method, so that the figures compare: the text is cut into chunks
// of one context, each run alone, and only the second half of each is scored.
#include <cmath>

#include <fmt/core.h>

#include "commands.hpp"
#include "engine_flags.hpp"
#include "json_output.hpp"
#include "llama_options.hpp"
#include "log.hpp"
#include "process.hpp"
#include "prompt_options.hpp"
#include "tokenizer.hpp"

namespace backplane {
namespace {

// Bounds the memory for logits, which take half a megabyte a token with a large vocabulary.
constexpr uint32_t predictions_per_step = 64;

struct Score {
    double surprise = 0; // the sum of -log(probability)
    size_t count = 0;

    double perplexity() const { return std::exp(surprise / static_cast<double>(count)); }
};

void score_chunk(Engine &engine, std::span<const int32_t> chunk, Score &score) {
    engine.truncate(0, 0);
    const size_t half = chunk.size() / 2;
    engine.prefill(0, chunk.first(half));

    const size_t step = std::min(predictions_per_step, engine.batch());
    for (size_t at = half; at + 1 < chunk.size();) {
        const auto count = static_cast<uint32_t>(std::min(step, chunk.size() - 1 - at));
        const Feed feed{.tokens = chunk.subspan(at, count), .predictions = count};
        engine.submit({&feed, 1}, Logits::all);
        for (const Prediction &prediction : engine.wait()) {
            const auto next = static_cast<size_t>(chunk[++at]);
            if (next >= prediction.logits().size()) {
                throw std::runtime_error(fmt::format("the model cannot predict token {}", next));
            }
            score.surprise -= prediction.log_probability(prediction.logits()[next]);
            ++score.count;
        }
    }
}

} // namespace

void perplexity_command(CommandLine &line) {
    EngineFlags flags(line, /*generates=*/false);
    PromptOptions text_options(line);
    uint32_t max_chunks = UINT32_MAX;
    line.option("--chunks", "N", max_chunks,
                "Stop after this many chunks of -c (default 512) tokens");
    add_llama_options(line);
    line.parse();

    const uint32_t context = flags.options.context != 0 ? flags.options.context : 512;
    if (context < 3 || max_chunks == 0) {
        throw UsageError("there is nothing to score: -c must be 3 or more, and --chunks above 0");
    }
    std::string text = text_options.read();
    if (text.ends_with('\n')) {
        text.pop_back();
    }
    const Model model = flags.model.load();
    const Tokenizer tokenizer(model.metadata);
    std::vector<int32_t> tokens = tokenizer.encode(text);
    if (tokens.size() < context) {
        throw std::runtime_error(
            fmt::format("the text has {} tokens, fewer than one context of {}; use a longer one or "
                        "a smaller -c",
                        tokens.size(), context));
    }

    flags.options.context = context;
    flags.options.predictions = predictions_per_step;
    RunningModel running = flags.start(model);
    const size_t chunk_count = std::min<size_t>(tokens.size() / context, max_chunks);
    Score score;
    for (size_t index = 0; index < chunk_count; ++index) {
        const auto chunk = std::span(tokens).subspan(index * context, context);
        if (tokenizer.adds_bos()) {
            chunk[0] = *tokenizer.bos();
        }
        score_chunk(running.engine(), chunk, score);
        log_verbose(
            fmt::format("chunk {} of {}: {:.4f}", index + 1, chunk_count, score.perplexity()));
    }

    if (flags.common.json) {
        print_json(
            {{"perplexity", score.perplexity()}, {"chunks", chunk_count}, {"tokens", score.count}});
    } else {
        fmt::print(results(), "perplexity {:.4f} over {} tokens in {} chunks of {}\n",
                   score.perplexity(), score.count, chunk_count, context);
    }
    running.finish();
}

} // namespace backplane
