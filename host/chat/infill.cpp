#include "infill.hpp"

#include <fmt/core.h>

namespace backplane {
namespace {

struct InfillTokens {
    const Metadata &metadata;
    const Tokenizer &tokenizer;

    // A GGUF file may name the token under either of two keys. Otherwise its spelling tells.
    std::optional<int32_t> find(std::initializer_list<std::string_view> roles,
                                std::initializer_list<std::string_view> names) const {
        for (const std::string_view role : roles) {
            const auto id =
                metadata.find<uint32_t>(fmt::format("tokenizer.ggml.{}_token_id", role));
            if (id && *id < tokenizer.size()) {
                return static_cast<int32_t>(*id);
            }
        }
        for (const std::string_view name : names) {
            if (const auto id = tokenizer.find(name)) {
                return id;
            }
        }
        return std::nullopt;
    }
};

class InfillWriter {
public:
    InfillWriter(const Tokenizer &tokenizer, size_t context)
        : tokenizer_(tokenizer), context_(context) {
        if (tokenizer.adds_bos()) {
            prompt_.tokens = {*tokenizer.bos()};
        }
    }

    void add(int32_t marker, std::string_view text) {
        const std::vector<int32_t> tokens =
            tokenizer_.encode(text, {.add_bos = false,
                                     .allows_control = [](size_t, size_t) { return false; },
                                     .context = context_});
        prompt_.text.append(tokenizer_.spelling(marker)).append(text);
        prompt_.tokens.push_back(marker);
        prompt_.tokens.insert(prompt_.tokens.end(), tokens.begin(), tokens.end());
        check_fits(prompt_.tokens.size(), context_);
    }

    TextPrompt finish() { return std::move(prompt_); }

private:
    const Tokenizer &tokenizer_;
    size_t context_;
    TextPrompt prompt_;
};

} // namespace

TextPrompt make_infill_prompt(const Infill &infill, const Metadata &metadata,
                              const Tokenizer &tokenizer, size_t context) {
    const InfillTokens tokens{metadata, tokenizer};
    const auto prefix = tokens.find(
        {"fim_pre", "prefix"}, {"<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>",
                                "<|code_prefix|>", "<|prefix|>", "▁<PRE>", "<PRE>", "[PREFIX]"});
    const auto suffix = tokens.find(
        {"fim_suf", "suffix"}, {"<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>",
                                "<|code_suffix|>", "<|suffix|>", "▁<SUF>", "<SUF>", "[SUFFIX]"});
    const auto middle = tokens.find(
        {"fim_mid", "middle"}, {"<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>",
                                "<|code_middle|>", "<|middle|>", "▁<MID>", "<MID>"});
    const bool has_suffix_first = suffix && tokenizer.spelling(*suffix) == "[SUFFIX]"; // Codestral
    if (!prefix || !suffix || !(middle || has_suffix_first)) {
        throw std::invalid_argument(
            "the model has no tokens to fill in the middle of a text; leave "
            "the suffix out, or use a model of code such as Qwen2.5-Coder");
    }

    InfillWriter writer(tokenizer, context);
    std::string before; // A model that has no token between files reads them as part of the prefix.
    const auto separator = tokens.find({"fim_sep"}, {"<|file_sep|>", "<file_sep>"});
    if (separator && !infill.other_files.empty()) {
        if (const auto repository = tokens.find({"fim_rep"}, {"<|repo_name|>", "<repo_name>"})) {
            writer.add(*repository, "project\n");
        }
        for (const Infill::File &file : infill.other_files) {
            writer.add(*separator, fmt::format("{}\n{}", file.name, file.text));
        }
        writer.add(*separator, "file\n");
    } else {
        for (const Infill::File &file : infill.other_files) {
            before.append(file.text).append("\n\n");
        }
    }
    if (has_suffix_first) {
        writer.add(*suffix, infill.suffix);
        writer.add(*prefix, before + infill.prefix + infill.middle);
    } else {
        writer.add(*prefix, before + infill.prefix);
        writer.add(*suffix, infill.suffix);
        writer.add(*middle, infill.middle);
    }
    return writer.finish();
}

} // namespace backplane
