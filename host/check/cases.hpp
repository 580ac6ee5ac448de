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
void add_expert_cases(Cases &cases);
void add_recurrent_cases(Cases &cases);
void add_range_cases(Cases &cases);
void add_sampling_cases(Cases &cases);
void add_size_cases(Cases &cases);
void add_step_cases(Cases &cases);
void add_model_cases(Cases &cases);

inline std::string type_name(bp_type type) {
    return bp_traits(type).name;
}

} // namespace backplane::check
