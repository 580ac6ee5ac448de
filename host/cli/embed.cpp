// backplane embed: turns texts into vectors, or scores them against a query.
#include <algorithm>

#include <fmt/format.h>

#include "commands.hpp"
#include "embedding_flags.hpp"
#include "json_output.hpp"
#include "log.hpp"
#include "process.hpp"
#include "prompt_options.hpp"
#include "saved_text.hpp"
#include "stopwatch.hpp"
#include "unicode_forms.hpp"

namespace backplane {
namespace {

// So many texts are embedded and printed at a time, which bounds the memory for their vectors.
constexpr size_t texts_at_a_time = 4096;

struct SourceText {
    std::string text;
    std::optional<std::string> file;
    size_t line = 0; // from 1, or 0 for a whole file or argument

    std::string name(size_t index) const {
        const std::string whole = file ? *file : "-p";
        if (line != 0) {
            return fmt::format("line {} of {}", line, whole);
        }
        return file ? whole : fmt::format("text {} of -p", index + 1);
    }
};

// Returns a file's text without what no editor shows: spaces at the ends of lines, blank lines at
// its end, and whether an accent is a character of its own.
std::string read_visible_text(const std::filesystem::path &path) {
    std::string text;
    for (const char byte :
         normalized(read_message_file(path), {.composed = true, .compatible = false})) {
        if (byte == '\n') {
            text.erase(text.find_last_not_of(" \t") + 1);
        }
        text += byte;
    }
    text.erase(text.find_last_not_of(" \t\n") + 1);
    if (text.empty()) {
        throw std::runtime_error(fmt::format("{} holds no text; leave it out", path.string()));
    }
    return text;
}

void add_source_texts(SourceText whole, bool by_lines, std::vector<SourceText> &texts) {
    if (!by_lines) {
        whole.text.erase(0, whole.file ? whole.text.find_first_not_of('\n') : 0);
        texts.push_back(std::move(whole));
        return;
    }
    std::string_view rest = whole.text;
    for (size_t line = 1; !rest.empty(); ++line) {
        const std::string_view text = rest.substr(0, rest.find('\n'));
        if (text.find_first_not_of(" \t\r") != std::string_view::npos) {
            texts.push_back({std::string(text), whole.file, line});
        }
        rest.remove_prefix(std::min(rest.size(), text.size() + 1));
    }
}

// The options that say which texts to embed.
struct TextFlags {
    explicit TextFlags(CommandLine &line) {
        line.option("-p,--prompt", "TEXT", arguments, "A text; may be repeated");
        line.option("-f,--file", "FILE", files, "A file that holds a text; may be repeated");
        line.flag("--lines", by_lines, "Take each line that is not blank as a text");
    }

    std::vector<SourceText> read() const {
        if (arguments.empty() && files.empty()) {
            throw UsageError("no text was given; give it with -p TEXT or -f FILE");
        }
        std::vector<SourceText> texts;
        for (const std::string &text : arguments) {
            require_utf8(text, "the text of -p");
            add_source_texts({text}, by_lines, texts);
        }
        for (const std::filesystem::path &path : files) {
            add_source_texts({read_visible_text(path), path.string()}, by_lines, texts);
        }
        return texts;
    }

    std::vector<std::string> arguments;
    std::vector<std::filesystem::path> files;
    bool by_lines = false;
};

// A JSON document would write each number with a double's digits, so this writes the text itself.
std::string record_of(const SourceText &source, size_t index, std::span<const float> row,
                      bool is_score) {
    std::string record = fmt::format(R"({{"index":{})", index);
    if (source.file) {
        record += R"(,"file":)";
        record += Json(*source.file).dump(-1, ' ', true, Json::error_handler_t::replace);
    }
    if (source.line != 0) {
        record += fmt::format(R"(,"line":{})", source.line);
    }
    return record + (is_score
                         ? fmt::format(R"(,"score":{},"logit":{}}})", relevance_of(row[0]), row[0])
                         : fmt::format(R"(,"embedding":[{}]}})", fmt::join(row, ",")));
}

// Prints a line for each text, or the elements of an array. Returns the number of tokens.
size_t print_embeddings(EmbeddingModel &model, EmbeddingRequest request,
                        std::span<const SourceText> texts, bool is_document) {
    size_t tokens = 0;
    for (size_t first = 0; first < texts.size(); first += texts_at_a_time) {
        const size_t count = std::min(texts_at_a_time, texts.size() - first);
        request.texts.clear();
        for (const SourceText &source : texts.subspan(first, count)) {
            request.texts.emplace_back(std::string_view(source.text));
        }
        Embeddings result;
        try {
            result = model.embed(request);
        } catch (const TextTooLong &error) {
            const size_t index = first + error.index;
            throw std::runtime_error(
                fmt::format("{} {} with --truncate", texts[index].name(index), error.problem));
        }
        for (size_t index = first; index < first + count; ++index) {
            const std::string record =
                record_of(texts[index], index, result.row(index - first), model.is_reranker());
            fmt::print(results(), "{}{}{}\n", is_document && index == 0 ? "[\n" : "", record,
                       is_document && index + 1 < texts.size() ? "," : "");
        }
        tokens += result.tokens;
    }
    if (is_document) {
        fmt::print(results(), "{}]\n", texts.empty() ? "[" : "");
    }
    return tokens;
}

} // namespace

void embed_command(CommandLine &line) {
    EngineFlags flags(line, /*generates=*/false);
    EmbeddingChoice embedding;
    add_embedding_flags(line, embedding);
    TextFlags text_flags(line);
    EmbeddingRequest request;
    std::optional<std::string> query;
    line.option("--query", "TEXT", query, "With a reranker, score each text against this");
    line.option("--prompt-name", "NAME", request.prompt_name,
                "Put the model's prompt of that name, such as `query`, before each text");
    line.option("--prefix", "TEXT", request.prompt, "Put this before each text instead");
    line.option("--dimensions", "N", request.dimensions, "Keep the first N numbers of each vector");
    line.flag("--truncate", request.truncates, "Cut a text that is too long, instead of failing");
    line.parse();
    request.query = query;

    const std::vector<SourceText> texts = text_flags.read();
    const OpenedModel opened(flags.model.load());
    const Model &model = opened.model();
    if (!embedding.applies_to(model)) {
        throw std::runtime_error(fmt::format(
            "{} is a language model; name an embedding model, or use this one with --embeddings "
            "or --reranking",
            model.path.string()));
    }
    const Registry registry = flags.common.open_registry(flags.device_text);
    RunningEmbedder running(opened, flags, embedding, flags.chosen_options(),
                            choose_devices(registry, flags.device_text));
    if (running.model().is_reranker() && !query) {
        throw UsageError("the model is a reranker, which scores texts; give it --query TEXT");
    }
    Stopwatch stopwatch;
    const size_t tokens = print_embeddings(running.model(), request, texts, flags.common.json);
    log_info(fmt::format("{} texts of {} tokens in all, in {:.3f} s", texts.size(), tokens,
                         stopwatch.lap()));
    running.finish();
}

} // namespace backplane
