// Writes a model of random weights, for tests and benchmarks.
#include <cstdio>
#include <vector>

#include <fmt/core.h>

#include "seeded_gguf.hpp"
#include "seeded_heads.hpp"
#include "seeded_model.hpp"
#include "test_files.hpp"

int main(int count, char **words) try {
    using namespace backplane::test;
    const std::vector<std::string> arguments(words + 1, words + count);
    const bool is_gguf = arguments.size() > 1 && arguments[1].ends_with(".gguf");
    const size_t required = is_gguf ? 3 : 2;
    if (arguments.size() < required || arguments.size() > required + 1) {
        fmt::print(stderr, "usage: generate-model CONFIG.json|CASE FOLDER [SEED]\n"
                           "       generate-model CONFIG.json|CASE FILE.gguf TYPE [SEED]\n"
                           "       generate-model 'HEAD for CASE' FOLDER\n");
        return 2;
    }
    const std::string &name = arguments[0];
    if (name.find(" for ") != std::string::npos) {
        write_head_case(name, arguments[1]);
        return 0;
    }
    const std::string config = name.ends_with(".json") ? read_file(name) : case_config(name);
    const uint64_t seed = arguments.size() > required ? std::stoull(arguments.back()) : 1;
    if (is_gguf) {
        write_seeded_gguf(config, arguments[1], weight_type_named(arguments[2]), seed);
    } else {
        write_seeded_folder(config, arguments[1], seed);
    }
    return 0;
} catch (const std::exception &error) {
    std::fprintf(stderr, "generate-model: %s\n", error.what());
    return 1;
}
