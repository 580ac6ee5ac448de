// Writes an embedder or a reranker of random weights, for tests and benchmarks.
#include <cstdio>

#include "encoder_cases.hpp"

int main(int count, char **words) try {
    using namespace backplane::test;
    if (count != 3 && count != 4) {
        std::fputs("usage: generate-encoder CASE|SHAPE FOLDER [FOLDER_OF_CASES_JSON]\n", stderr);
        return 2;
    }
    const EncoderCases cases(count == 4 ? words[3] : BACKPLANE_ENCODER_CASES);
    write_seeded_encoder(cases.description(words[1]), words[2]);
    return 0;
} catch (const std::exception &error) {
    std::fprintf(stderr, "generate-encoder: %s\n", error.what());
    return 1;
}
