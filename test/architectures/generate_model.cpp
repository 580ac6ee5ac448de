// Writes a model of random weights, for tests and benchmarks.
#include <cstdio>
#include <span>

#include <fmt/core.h>

#include "seeded_model.hpp"
#include "test_files.hpp"

int main(int count, char **words) try {
    using namespace backplane::test;
    const std::span arguments(words + 1, words + count);
    if (arguments.size() < 2 || arguments.size() > 3) {
        fmt::print(stderr, "usage: generate-model CONFIG.json|CASE FOLDER [SEED]\n");
        return 2;
    }
    const std::string config = arguments[0];
    write_seeded_folder(config.ends_with(".json") ? read_file(config) : case_config(config),
                        arguments[1], arguments.size() == 3 ? std::stoull(arguments[2]) : 1);
    return 0;
} catch (const std::exception &error) {
    std::fprintf(stderr, "generate-model: %s\n", error.what());
    return 1;
}
