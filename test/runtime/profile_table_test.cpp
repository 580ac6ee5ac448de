// The arithmetic of the profile's table, on times that are made up.
#include "profile_table.hpp"
#include "testing.hpp"

using namespace backplane;
using namespace backplane::test;

namespace {

const ProfiledDevice devices[] = {{"gpu0", false, DeviceLimits{100e9, 1000e9}},
                                  {"cpu0", true, DeviceLimits{10e9, 50e9}}};

std::string table_of(const StageProfile &stage) {
    std::string text = stage_table("Stage", stage, devices);
    const auto both_spaces = [](char a, char b) { return a == ' ' && b == ' '; };
    text.erase(std::unique(text.begin(), text.end(), both_spaces), text.end());
    return text;
}

} // namespace

TEST_CASE("a profile sets each phase against its device's limits, and applies Amdahl's law") {
    StageProfile stage{.steps = 2, .tokens = 3, .seconds = 1};
    stage.phases[{0, "matmul"}] = {4, 0.15, 12'000'000'000, 15'000'000'000};
    stage.phases[{0, "copy", true}] = {2, 0.05, 1'000'000'000, 0};
    stage.phases[{1, "matmul"}] = {4, 0.5, 4'000'000'000, 5'000'000'000};
    stage.phases[{1, "attention"}] = {2, 0.25, 500'000'000, 10'000'000'000};

    // 0.2 s stay. On the GPU the product would be bound by its bytes, to 0.04 s, and attention by
    // its operations, to 0.01 s.
    CHECK(table_of(stage) ==
          "Stage: steps 2, tokens 3, 1000.000 ms\n"
          " device phase calls ms share GB/s of limit Gop/s of limit\n"
          " gpu0 matmul 4 150.000 15.0% 80.0 80.0% 100.0 10.0%\n"
          " gpu0 all phases 4 150.000 15.0% 80.0 80.0% 100.0 10.0%\n"
          " gpu0 copy 2 50.000 5.0% 20.0\n"
          " cpu0 matmul 4 500.000 50.0% 8.0 80.0% 10.0 20.0%\n"
          " cpu0 attention 2 250.000 25.0% 2.0 20.0% 40.0 80.0%\n"
          " cpu0 all phases 6 750.000 75.0% 6.0 60.0% 20.0 40.0%\n"
          " host between phases 50.000 5.0%\n"
          " The CPU and transfers take 80.0%. By Amdahl's law, moving that to a GPU gains at most "
          "5.00x, and 4.00x at the limits of gpu0.\n");

    std::erase_if(stage.phases, [](const auto &phase) { return phase.first.device == 1; });
    CHECK_THAT(table_of(stage), has_text("nothing left to move") && !has_text("cpu0"));

    stage.phases = {{{1, "matmul"}, {1, 1, 4'000'000'000, 0}}};
    CHECK_THAT(table_of(stage), has_text("as much as the GPU is faster, and 25.00x"));
}
