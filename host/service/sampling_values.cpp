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
