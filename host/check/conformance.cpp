#include "conformance.hpp"

#include "cases.hpp"
#include "words.hpp"

namespace backplane::check {
namespace {

CaseResult run_case(const Case &test, const Device &device, uint32_t thread_count) {
    try {
        Trial trial(device, thread_count, test.name);
        test.run(trial);
        return {.name = test.name, .error_share = trial.finish()};
    } catch (const Unsupported &refusal) {
        return {test.name, Outcome::unsupported, refusal.what()};
    } catch (const DeviceError &error) {
        const bool is_refusal = error.status() == BP_UNSUPPORTED;
        return {test.name, is_refusal ? Outcome::unsupported : Outcome::failed, error.what()};
    } catch (const Mismatch &mismatch) {
        return {test.name, Outcome::failed, mismatch.what()};
    }
}

} // namespace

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

void run_conformance(const Device &device, const ConformanceOptions &options,
                     const std::function<void(const CaseResult &)> &report) {
    Cases cases;
    add_row_cases(cases);
    add_matmul_cases(cases);
    add_attention_cases(cases);
    add_expert_cases(cases);
    add_recurrent_cases(cases);
    add_step_cases(cases);
    add_model_cases(cases);
    for (const Case &test : cases.all) {
        if (lower_case(test.name).find(lower_case(options.filter)) != std::string::npos) {
            report(run_case(test, device, options.thread_count));
        }
    }
}

} // namespace backplane::check
