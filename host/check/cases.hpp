// Declares the cases of the conformance run, in a file for each group.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "trial.hpp"

namespace backplane::check {

struct Case {
    std::string name;
    std::function<void(Trial &)> run;
};

struct Cases {
    std::vector<Case> all;

    void add(std::string name, std::function<void(Trial &)> run) {
        all.push_back({std::move(name), std::move(run)});
    }
};

void add_row_cases(Cases &cases);
void add_matmul_cases(Cases &cases);
void add_attention_cases(Cases &cases);
void add_encoder_cases(Cases &cases);
void add_latent_cases(Cases &cases);
void add_expert_cases(Cases &cases);
void add_recurrent_cases(Cases &cases);
void add_range_cases(Cases &cases);
void add_sampling_cases(Cases &cases);
void add_size_cases(Cases &cases);
void add_step_cases(Cases &cases);
void add_model_cases(Cases &cases);

// The activations that ABI 1.1 added, with their names in the cases.
constexpr std::pair<const char *, uint32_t> later_activations[] = {
    {"exact gelu", BP_ACTIVATION_GELU},
    {"squared relu", BP_ACTIVATION_SQUARED_RELU},
    {"sigmoid root", BP_ACTIVATION_SIGMOID_ROOT}};

inline std::string type_name(bp_type type) {
    return bp_traits(type).name;
}

} // namespace backplane::check
