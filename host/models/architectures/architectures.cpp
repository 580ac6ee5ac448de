#include "architectures.hpp"

#include <fmt/format.h>

namespace backplane {

Architecture find_architecture(std::string_view name) {
    constexpr std::pair<std::string_view, Architecture> table[] = {
        {"gemma2", gemma2},    {"gemma3", gemma3},      {"gemma4", gemma4},
        {"glm4", glm4},        {"gpt-oss", gpt_oss},    {"gpt2", gpt2},
        {"granite", granite},  {"granitemoe", granite}, {"lfm2", lfm2},
        {"llama", llama},      {"mistral3", mistral3},  {"olmo2", olmo2},
        {"phi3", phi3},        {"qwen2", qwen2},        {"qwen3", qwen3},
        {"qwen3moe", qwen3},   {"qwen3vl", qwen3},      {"qwen3vlmoe", qwen3},
        {"qwen3next", qwen35}, {"qwen35", qwen35},      {"qwen35moe", qwen35},
        {"smollm3", smollm3},
    };
    std::vector<std::string_view> known;
    for (const auto &[candidate, architecture] : table) {
        if (candidate == name) {
            return architecture;
        }
        known.push_back(candidate);
    }
    throw std::invalid_argument(fmt::format("its architecture is '{}', and the known ones are {}",
                                            name, fmt::join(known, ", ")));
}

} // namespace backplane
