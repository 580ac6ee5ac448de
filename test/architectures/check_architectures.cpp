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
        double worst = 0;
        (runs_.*run)(engine, [&](const Prediction &prediction, size_t row) {
            const double error =
                error_of(prediction.logits(), answers_.at("log_probabilities").at(row));
            worst = std::isnan(error) ? INFINITY : std::max(worst, error);
        });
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
