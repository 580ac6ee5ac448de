#include "sampling_values.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <stdexcept>

#include <fmt/core.h>

#include "log.hpp"

namespace backplane {
namespace {

// Converters store these keys as integers, floats or strings, and all three count.
struct AsNumber {
    double operator()(std::string_view text) const {
        double number = NAN;
        std::from_chars(text.data(), text.data() + text.size(), number);
        return number;
    }
    double operator()(auto number) const { return static_cast<double>(number); }
};

std::optional<double> find_recommendation(const Metadata &metadata, const char *key, double min) {
    const Value *value = key ? metadata.find_value(key) : nullptr;
    if (!value) {
        return std::nullopt;
    }
    const double number = value->is_array ? NAN : std::visit(AsNumber(), (*value)[0]);
    if (number >= min && number <= FLT_MAX) {
        return number;
    }
    log_warning(fmt::format("the model's {} is no usable number, so the default is taken", key));
    return std::nullopt;
}

// A negative count means "all", which each option spells in its own way.
void read_count(const Metadata &metadata, const char *key, uint32_t &count, uint32_t all) {
    if (const auto number = find_recommendation(metadata, key, -FLT_MAX)) {
        count = *number < 0 ? all : static_cast<uint32_t>(std::min<double>(*number, UINT32_MAX));
    }
}

} // namespace

std::string sampler_letters(const std::vector<std::string> &names) {
    static const std::map<std::string, char> letters = {
        {"penalties", 'e'}, {"top_k", 'k'}, {"top-k", 'k'}, {"top_p", 'p'},       {"top-p", 'p'},
        {"nucleus", 'p'},   {"min_p", 'm'}, {"min-p", 'm'}, {"temperature", 't'}, {"temp", 't'}};
    std::string result;
    for (const std::string &name : names) {
        if (const auto found = letters.find(name); found != letters.end()) {
            result += found->second;
        }
    }
    return result;
}

void keep_samplers(std::string letters, SamplingOptions &options) {
    std::string ours = "ekpmt";
    std::erase_if(letters, [&](char letter) { return ours.find(letter) == std::string::npos; });
    std::erase_if(ours, [&](char letter) { return letters.find(letter) == std::string::npos; });
    if (letters != ours) {
        throw std::invalid_argument("has an order that is not supported; use penalties, top_k, "
                                    "top_p, min_p, temperature");
    }
    const auto turn_off = [&](char letter, auto &option, auto off) {
        option = letters.find(letter) == std::string::npos ? off : option;
    };
    turn_off('e', options.repeat_penalty, 1.0f);
    turn_off('e', options.presence_penalty, 0.0f);
    turn_off('e', options.frequency_penalty, 0.0f);
    turn_off('k', options.top_k, 0u);
    turn_off('p', options.top_p, 1.0f);
    turn_off('m', options.min_p, 0.0f);
    turn_off('t', options.temperature, 1.0f);
}

void check_sampling(const SamplingOptions &options) {
    for (const SamplingNumber &number : sampling_numbers) {
        if (const float value = options.*number.member;
            !std::isfinite(value) || value < number.min) {
            const char *bound = number.min < 0 ? "" : number.min == 0 ? ", 0 or more" : " above 0";
            throw std::invalid_argument(
                fmt::format("{} is {}, but must be a finite number{}", number.name, value, bound));
        }
    }
}

SamplingOptions recommended_sampling(const Metadata &metadata) {
    SamplingOptions options;
    for (const SamplingNumber &number : sampling_numbers) {
        if (const auto value = find_recommendation(metadata, number.model_key, number.min)) {
            options.*number.member = static_cast<float>(*value);
        }
    }
    read_count(metadata, "general.sampling.top_k", options.top_k, 0);
    read_count(metadata, "general.sampling.penalty_last_n", options.repeat_window, UINT32_MAX);

    for (const char *key : {"general.sampling.mirostat", "general.sampling.xtc_probability"}) {
        if (find_recommendation(metadata, key, 0).value_or(0) > 0) {
            log_warning(fmt::format("the model's {} asks for a sampler that Backplane lacks, so "
                                    "it is left out",
                                    key));
        }
    }
    return options;
}

} // namespace backplane
