#include "pre_tokenizers.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "file_error.hpp"

namespace backplane {
namespace {

constexpr std::string_view fallback_name = "default";

// Each is spelled as in its model's tokenizer.json, so that a folder's is recognized.
constexpr std::string_view llama3_pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view qwen2_pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
    R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view qwen35_pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|)"
    R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view tekken_pattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
    R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view gpt4o_pattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view bailing_pattern =
    R"('(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}|)"
    R"( ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+)";

// These are spelled for the reader.
constexpr std::string_view seed_pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
    R"( ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+)";
// Han characters are words by themselves, and no part of those in other scripts.
constexpr std::string_view kimi_pattern =
    R"(\p{sc=Han}+|)"
    R"([^\r\n\p{L}\p{N}]?(?:(?!\p{sc=Han})[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])*)"
    R"((?:(?!\p{sc=Han})[\p{Ll}\p{Lm}\p{Lo}\p{M}])+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"([^\r\n\p{L}\p{N}]?(?:(?!\p{sc=Han})[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])+)"
    R"((?:(?!\p{sc=Han})[\p{Ll}\p{Lm}\p{Lo}\p{M}])*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|)"
    R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view bloom_pattern = R"( ?[^\s()|.,!?…。，、\x{964}\x{6d4}\x{60c}]+)";
constexpr std::string_view deepseek3_pattern =
    R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|)"
    R"( ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view deepseek_scripts = R"([\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+)";
// Letters with a case, as an older Unicode had them.
constexpr std::string_view deepseek_letters =
    R"(\s?[A-Za-z\x{b5}\x{c0}-\x{d6}\x{d8}-\x{f6}\x{f8}-\x{1ba}\x{1bc}-\x{1bf}\x{1c4}-\x{293})"
    R"(\x{295}-\x{2af}\x{370}-\x{373}\x{376}\x{377}\x{37b}-\x{37d}\x{37f}\x{386}\x{388}-\x{38a})"
    R"(\x{38c}\x{38e}-\x{3a1}\x{3a3}-\x{3f5}\x{3f7}-\x{481}\x{48a}-\x{52f}\x{531}-\x{556})"
    R"(\x{10a0}-\x{10c5}\x{13a0}-\x{13f5}\x{13f8}-\x{13fd}\x{1c90}-\x{1cba}\x{1cbd}-\x{1cbf})"
    R"(\x{1d00}-\x{1d2b}\x{1d6b}-\x{1d77}\x{1d79}-\x{1d9a}\x{1e00}-\x{1f15}\x{1f18}-\x{1f1d})"
    R"(\x{1f20}-\x{1f45}\x{1f48}-\x{1f4d}\x{1f50}-\x{1f57}\x{1f59}\x{1f5b}\x{1f5d})"
    R"(\x{1f5f}-\x{1f7d}\x{1f80}-\x{1fb4}\x{1fb6}-\x{1fbc}\x{1fbe}\x{1fc2}-\x{1fc4})"
    R"(\x{1fc6}-\x{1fcc}\x{1fd0}-\x{1fd3}\x{1fd6}-\x{1fdb}\x{1fe0}-\x{1fec}\x{1ff2}-\x{1ff4})"
    R"(\x{1ff6}-\x{1ffc}\x{2102}\x{2107}\x{210a}-\x{2113}\x{2115}\x{2119}-\x{211d}\x{2124})"
    R"(\x{2126}\x{2128}\x{212a}-\x{212d}\x{212f}-\x{2134}\x{2139}\x{213c}-\x{213f})"
    R"(\x{2145}-\x{2149}\x{214e}\x{2183}\x{2184}\x{2c00}-\x{2c7b}\x{2c7e}-\x{2ce4})"
    R"(\x{2ceb}-\x{2cee}\x{2cf2}\x{2cf3}\x{a640}-\x{a66d}\x{a680}-\x{a69b}\x{a722}-\x{a76f})"
    R"(\x{a771}-\x{a787}\x{a78b}-\x{a78e}\x{ab70}-\x{abbf}\x{fb00}-\x{fb06}\x{fb13}-\x{fb17})"
    R"(\x{ff21}-\x{ff3a}\x{ff41}-\x{ff5a}\x{10400}-\x{1044f}\x{104b0}-\x{104d3})"
    R"(\x{104d8}-\x{104fb}\x{10c80}-\x{10cb2}\x{10cc0}-\x{10cf2}\x{118a0}-\x{118df})"
    R"(\x{1e900}-\x{1e943}]+)";

bool is_composing(const TextStep &step) {
    return step.kind == TextStep::Kind::nfc;
}

// The table's patterns match every character, so keeping their matches is isolating them.
bool cut_alike(const TextStep &a, const TextStep &b) {
    const auto kind_of = [](const TextStep &step) {
        return step.kind == TextStep::Kind::keep ? TextStep::Kind::isolate : step.kind;
    };
    return kind_of(a) == kind_of(b) && a.pattern == b.pattern;
}

std::span<const TextStep> after_composing(std::span<const TextStep> steps) {
    return steps.subspan(!steps.empty() && is_composing(steps[0]) ? 1 : 0);
}

} // namespace

std::vector<TextStep> PreTokenizer::steps() const {
    std::vector<TextStep> list;
    if (composes) {
        list.push_back({TextStep::Kind::nfc});
    }
    for (const std::string_view pattern : patterns) {
        list.push_back({TextStep::Kind::isolate, std::string(pattern)});
    }
    list.push_back({TextStep::Kind::spell_bytes});
    return list;
}

std::span<const PreTokenizer> known_pre_tokenizers() {
    static const std::vector<PreTokenizer> table = {
        {.names = {"gpt-2", "phi-2", "exaone4", "gigachat", "granite-docling", "jais", "mellum",
                   "roberta-bpe", "trillion", "a.x-4.0"},
         .patterns = {gpt2_pattern}},
        {.names = {"olmo", "mpt"}, .patterns = {gpt2_pattern}, .composes = true},
        {.names = {"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone",
                   "minerva-7b", "mellum2"},
         .patterns = {digit_pattern, gpt2_pattern}},
        {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2", "midm-2.0",
                   "pixtral"},
         .patterns = {llama3_pattern},
         .keeps_known_words = true,
         .adds_bos = true},
        // Llama 3's without a BOS, which is also SmolLM3's.
        {.names = {"smaug-bpe"}, .patterns = {llama3_pattern}, .keeps_known_words = true},
        {.names = {"dbrx", "glm4", "chatglm-bpe"}, .patterns = {llama3_pattern}},
        {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {qwen2_pattern}, .composes = true},
        {.names = {"stablelm2", "grok-2", "hunyuan", "kormo", "megrez", "solar-open"},
         .patterns = {qwen2_pattern}},
        {.names = {"qwen35"}, .patterns = {qwen35_pattern}, .composes = true},
        {.names = {"tekken"},
         .patterns = {tekken_pattern},
         .keeps_known_words = true,
         .adds_bos = true},
        {.names = {"gpt-4o", "llama4"}, .patterns = {gpt4o_pattern}, .keeps_known_words = true},
        {.names = {"minimax-m2", "kanana2"}, .patterns = {gpt4o_pattern}},
        {.names = {"kimi-k2"}, .patterns = {kimi_pattern}, .keeps_known_words = true},
        {.names = {"deepseek-llm"},
         .patterns = {R"([\r\n])", deepseek_letters,
                      R"(\s?[!-/:-~！-／：-～\x{2018}-\x{201f}\x{3000}-\x{3002}]+)",
                      R"((?<!\s)\s++$)", deepseek_scripts, R"(\p{N}+)"}},
        {.names = {"deepseek-coder"},
         .patterns = {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", deepseek_scripts,
                      digit_pattern}},
        {.names = {"deepseek-v3", "hunyuan-dense", "joyai-llm"},
         .patterns = {R"(\p{N}{1,3})", R"([\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+)",
                      deepseek3_pattern}},
        {.names = {"falcon"}, .patterns = {R"([\p{P}$+<=>^~|`]+)", gpt2_pattern, "[0-9]{3}"}},
        {.names = {"bloom", "gpt3-finnish", "poro-chat"}, .patterns = {bloom_pattern}},
        {.names = {"viking"}, .patterns = {bloom_pattern, digit_pattern}},
        {.names = {"bailingmoe", "bailingmoe2", "llada-moe"}, .patterns = {bailing_pattern}},
        {.names = {"seed-coder"}, .patterns = {seed_pattern}},
        {.names = {fallback_name},
         .patterns = {R"([\p{P}$+<=>^~|]+)", gpt2_pattern, R"(\p{N}+)", "[0-9]{3}"}},
    };
    return table;
}

const PreTokenizer &pre_tokenizer_named(std::string_view name) {
    std::vector<std::string_view> known;
    for (const PreTokenizer &entry : known_pre_tokenizers()) {
        if (std::ranges::find(entry.names, name) != entry.names.end()) {
            return entry;
        }
        known.push_back(entry.names.front());
    }
    throw std::runtime_error(
        fmt::format("the model's pre-tokenizer {} is not supported; name its Hugging Face folder "
                    "instead. Those known are {}, and their other names",
                    quoted_excerpt(name), fmt::join(known, ", ")));
}

const PreTokenizer &pre_tokenizer_like(std::span<const TextStep> steps) {
    for (const PreTokenizer &entry : known_pre_tokenizers()) {
        if (std::ranges::equal(after_composing(entry.steps()), after_composing(steps), cut_alike)) {
            return entry;
        }
    }
    return pre_tokenizer_named(fallback_name);
}

bool has_nameless_pre_tokenizer(const Metadata &metadata) {
    return metadata.contains(text_steps_key) &&
           metadata.find<std::string>("tokenizer.ggml.model") == "gpt2" &&
           metadata.find<std::string>("tokenizer.ggml.pre") == fallback_name;
}

} // namespace backplane
