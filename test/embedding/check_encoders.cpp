// Runs every seeded encoder on one device, against the recorded answers of sentence-transformers.
#include <cstdio>

#include <fmt/format.h>

#include "encoder_cases.hpp"
#include "registry.hpp"

namespace backplane::test {
namespace {

// A case fails if its results are off, or if any of its nodes runs on another device.
bool check_encoders(const std::string &device, const EncoderCases &cases) {
    const Registry registry(Settings::from_process_environment(),
                            {.wanted_kinds = wanted_kinds(device)});
    const std::vector<Device> devices = choose_devices(registry, device);
    fmt::print("{:28}{:>10}{:>10}{:>14}\n", "Errors on " + devices.front().id, "alone", "together",
               "in short steps");
    size_t failed = 0;
    for (const std::string &name : cases.names()) {
        const OpenedModel file(load_model(cases.write(name)));
        EmbeddingModel model(file, devices, {});
        EmbeddingModel with_short_steps(file, devices, {.batch = 24});
        const std::array errors = {cases.error_of(name, model, false),
                                   cases.error_of(name, model, true),
                                   cases.error_of(name, with_short_steps, true)};
        const bool stays = model.device_ids() == std::vector{devices.front().id};
        const bool passes = stays && std::ranges::max(errors) < EncoderCases::tolerance;
        fmt::print("{:28}{:10.1e}{:10.1e}{:14.1e}  {}{}\n", name, errors[0], errors[1], errors[2],
                   passes ? "passed" : "failed", stays ? "" : ": " + model.summary());
        std::fflush(stdout);
        failed += passes ? 0 : 1;
    }
    fmt::print("{} passed, {} failed\n", cases.names().size() - failed, failed);
    return failed == 0;
}

} // namespace
} // namespace backplane::test

int main(int count, char **words) try {
    using namespace backplane::test;
    if (count != 2 && count != 3) {
        fmt::print(stderr, "usage: check-encoders DEVICE [FOLDER_OF_CASES_JSON]\n");
        return 2;
    }
    return check_encoders(words[1], EncoderCases(count == 3 ? words[2] : BACKPLANE_ENCODER_CASES))
               ? 0
               : 1;
} catch (const std::exception &error) {
    std::fprintf(stderr, "check-encoders: %s\n", error.what());
    return 1;
}
