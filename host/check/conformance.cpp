#include "conformance.hpp"

#include <algorithm>
#include <stdexcept>

#include "cases.hpp"
#include "words.hpp"

namespace backplane::check {

std::string_view outcome_name(Outcome outcome) {
    switch (outcome) {
    case Outcome::passed:
        return "passed";
    case Outcome::failed:
        return "failed";
    case Outcome::unsupported:
        return "unsupported";
    }
    return "unknown";
}

bool ConformanceOptions::selects(std::string_view case_name) const {
    return (name.empty() || name == case_name) &&
           lower_case(case_name).find(lower_case(filter)) != std::string::npos;
}

CaseResult DeviceCase::run(const Device &device, uint32_t thread_count) const {
    try {
        return {.name = name, .error_share = body(device, thread_count)};
    } catch (const Unsupported &refusal) {
        return {name, Outcome::unsupported, refusal.what()};
    } catch (const DeviceError &error) {
        const bool is_refusal = error.status() == BP_UNSUPPORTED;
        return {name, is_refusal ? Outcome::unsupported : Outcome::failed, error.what()};
    } catch (const std::runtime_error &mismatch) {
        return {name, Outcome::failed, mismatch.what()};
    }
}

DeviceCase rule_case(std::string name, void (*check)(const Device &, uint32_t),
                     std::function<bool(const Device &)> applies_to) {
    const auto body = [check](const Device &device, uint32_t thread_count) {
        check(device, thread_count);
        return 0.0;
    };
    return {std::move(name), body, std::move(applies_to)};
}

std::vector<DeviceCase> device_cases(const ConformanceOptions &options) {
    Cases cases;
    add_row_cases(cases);
    add_matmul_cases(cases);
    add_attention_cases(cases);
    add_encoder_cases(cases);
    add_latent_cases(cases);
    add_expert_cases(cases);
    add_recurrent_cases(cases);
    add_sampling_cases(cases);
    add_step_cases(cases);
    add_model_cases(cases);
    add_range_cases(cases);
    add_size_cases(cases);

    std::vector<DeviceCase> all = contract_cases();
    std::ranges::copy(claim_cases(), std::back_inserter(all));
    for (const Case &test : cases.all) {
        all.push_back({test.name, [test](const Device &device, uint32_t thread_count) {
                           Trial trial(device, thread_count, test.name);
                           test.run(trial);
                           return trial.finish();
                       }});
    }
    std::erase_if(all, [&](const DeviceCase &test) { return !options.selects(test.name); });
    return all;
}

void run_conformance(const Device &device, const ConformanceOptions &options,
                     const std::function<void(const CaseResult &)> &report) {
    for (const DeviceCase &test : device_cases(options)) {
        if (test.applies(device)) {
            report(test.run(device, options.thread_count));
        }
    }
}

} // namespace backplane::check
