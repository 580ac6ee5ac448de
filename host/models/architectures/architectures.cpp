#include "architectures.hpp"

#include <fmt/format.h>

namespace backplane {

Architecture find_architecture(std::string_view name) {
    constexpr std::pair<std::string_view, Architecture> table[] = {
        {"deepseek2", deepseek2},
        {"gemma2", gemma2},
        {"gemma3", gemma3},
        {"gemma4", gemma4},
        {"glm4", glm4},
        {"glm4moe", glm4_moe},
        {"gpt-oss", gpt_oss},
        {"gpt2", gpt2},
        {"granite", granite},
        {"granitehybrid", granite},
        {"granitemoe", granite},
        {"lfm2", lfm2},
        {"lfm2moe", lfm2},
        {"llama", llama},
        {"minimax-m2", minimax_m2},
        {"mistral3", mistral3},
        {"nemotron_h", nemotron_h},
        {"nemotron_h_moe", nemotron_h},
        {"olmo2", olmo2},
        {"phi3", phi3},
        {"qwen2", qwen2},
        {"qwen3", qwen3},
        {"qwen35", qwen35},
        {"qwen35moe", qwen35},
        {"qwen3moe", qwen3},
        {"qwen3next", qwen35},
        {"qwen3vl", qwen3},
        {"qwen3vlmoe", qwen3},
        {"qwen4exp", qwen4_exp},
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
