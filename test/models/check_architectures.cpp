// Checks one device against the models and answers that `with_transformers.py export` wrote.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "prompt_runs.hpp"
#include "registry.hpp"
#include "test_files.hpp"

namespace backplane::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr uint32_t batches[] = {448, 65, 7, 1};

double deviation(const std::vector<double> &values) {
    const auto count = static_cast<double>(values.size());
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    return std::sqrt(squares / count - mean * mean);
}

// The RMS error of the logits, over their deviation.
double error_of(std::span<const float> logits, std::vector<double> expected) {
    expected.resize(std::min(expected.size(), logits.size())); // the converter cuts Gemma's padding
    std::vector<double> differences(expected.size());
    std::ranges::transform(expected, logits, differences.begin(), std::minus<>());
    return deviation(differences) / deviation(expected);
}

using Table = std::vector<double>; // [position][token]

// The logits of one sequence, at the positions that have answers.
struct Outcome {
    size_t width; // of a Table
    std::vector<std::pair<size_t, std::vector<float>>> logits_by_row;

    std::vector<double> errors(const Table &expected) const {
        std::vector<double> all;
        for (const auto &[row, logits] : logits_by_row) {
            const auto answer = std::span(expected).subspan(row * width, width);
            const double error = error_of(logits, {answer.begin(), answer.end()});
            all.push_back(std::isnan(error) ? INFINITY : error);
        }
        return all;
    }

    double squared_error(const Table &expected) const {
        const std::vector<double> all = errors(expected);
        return std::inner_product(all.begin(), all.end(), all.begin(), 0.0);
    }
};

// Either of two tied experts is right. Each change is what the other one does to transformers'
// answers, and they are small enough to add up. Takes those that bring the answers closer.
Table with_ties_as_fallen(const Outcome &outcome, Table expected, std::vector<Table> changes) {
    const auto changed = [&](Table change) {
        std::ranges::transform(change, expected, change.begin(), std::plus<>());
        return change;
    };
    const auto error_after = [&](const Table &change) {
        return outcome.squared_error(changed(change));
    };
    while (!changes.empty()) {
        const auto best = std::ranges::min_element(changes, {}, error_after);
        if (error_after(*best) >= outcome.squared_error(expected)) {
            break;
        }
        expected = changed(*best);
        changes.erase(best);
    }
    return expected;
}

class CaseCheck {
public:
    CaseCheck(const fs::path &folder, std::vector<Device> devices)
        : answers_(Json::parse(read_file(folder / "expected.json"))),
          runs_{answers_.at("prompt"), answers_.at("positions")}, devices_(std::move(devices)) {}

    // Prints the worst error of each way to run the prompt.
    bool passes(const fs::path &path) const try {
        const Model model = load_model(path);
        std::vector<double> errors;
        for (const uint32_t batch : batches) {
            errors.push_back(worst_error(model, {.batch = batch}, &PromptRuns::alone));
        }
        errors.push_back(worst_error(
            model, {.batch = PromptRuns::shared_batch, .sequences = PromptRuns::sequence_count},
            &PromptRuns::together));
        const bool passed = std::ranges::max(errors) < answers_.at("tolerance").get<double>();
        fmt::print("{:9.1e}  {}\n", fmt::join(errors, ""), passed ? "passed" : "FAILED");
        return passed;
    } catch (const std::exception &error) {
        fmt::print("  FAILED: {}\n", error.what());
        return false;
    }

private:
    double worst_error(const Model &model, EngineOptions options,
                       decltype(&PromptRuns::alone) run) const {
        options.context = answers_.at("context");
        options.threads = 1;
        Engine engine(model, devices_, options);
        if (engine.device_ids() != std::vector{devices_.front().id}) {
            throw std::runtime_error(
                fmt::format("it runs on {}", fmt::join(engine.device_ids(), " and ")));
        }
        const Table expected = answers_.at("log_probabilities");
        std::vector<Outcome> outcomes(options.sequences,
                                      {expected.size() / answers_.at("positions").size(), {}});
        (runs_.*run)(engine, [&](const Prediction &prediction, uint32_t sequence, size_t row) {
            const std::span<const float> logits = prediction.logits();
            outcomes[sequence].logits_by_row.emplace_back(
                row, std::vector(logits.begin(), logits.end()));
        });

        // Sequences at different paces take different kernels, so a tie may fall either way in
        // each.
        double worst = 0;
        for (const Outcome &outcome : outcomes) {
            const Table fallen =
                with_ties_as_fallen(outcome, expected, answers_.at("changes_by_ties"));
            worst = std::max(worst, std::ranges::max(outcome.errors(fallen)));
        }
        return worst;
    }

    Json answers_;
    PromptRuns runs_;
    std::vector<Device> devices_;
};

bool check_all(const std::string &device, const std::set<fs::path> &cases) {
    const Registry registry(Settings::from_process_environment(),
                            {.wanted_kinds = wanted_kinds(device)});
    const std::vector<Device> devices = choose_devices(registry, device);
    fmt::print("{:36}{:9}{:>9}\n", "Errors on " + devices.front().id + ", in chunks of",
               fmt::join(batches, ""), "together");
    size_t passed = 0;
    size_t checked = 0;
    for (const fs::path &folder : cases) {
        const CaseCheck check(folder, devices);
        for (const char *source : {"folder", "model.gguf"}) {
            if (fs::exists(folder / source)) {
                fmt::print("{:24}{:12}", folder.filename().string(), source);
                std::fflush(stdout);
                passed += check.passes(folder / source) ? 1 : 0;
                ++checked;
            }
        }
    }
    fmt::print("{} passed, {} failed\n", passed, checked - passed);
    return checked != 0 && passed == checked;
}

} // namespace
} // namespace backplane::test

int main(int count, char **words) try {
    if (count < 3) {
        fmt::print(stderr, "usage: check-architectures DEVICE CASE_FOLDER...\n");
        return 2;
    }
    return backplane::test::check_all(words[1], {words + 2, words + count}) ? 0 : 1;
} catch (const std::exception &error) {
    std::fprintf(stderr, "check-architectures: %s\n", error.what());
    return 1;
}
