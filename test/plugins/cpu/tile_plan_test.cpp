#include "tile_plan.hpp"

#include "testing.hpp"

TEST_CASE("runs take every strip once, fit their scratch, and share out evenly") {
    using namespace backplane::cpu;
    const uint32_t strips = GENERATE(1U, 7U, 18U, 128U, 449U, 4008U);
    const uint32_t blocks = GENERATE(1U, 2U, 3U, 8U);
    const uint32_t workers = GENERATE(1U, 5U, 16U, 56U);
    CAPTURE(strips, blocks, workers);

    const uint32_t runs = tile_run_count(strips, blocks, workers);
    CHECK((runs == strips || runs * blocks % workers == 0));
    uint32_t next = 0;
    for (uint32_t index = 0; index < runs; ++index) {
        const StripRange run = nth_run(index, runs, strips);
        REQUIRE((run.first == next && run.count >= 1 && run.count <= kRunStrips));
        next += run.count;
    }
    CHECK(next == strips);
}

TEST_CASE("blocks are whole passes that fit their scratch") {
    using namespace backplane::cpu;
    const uint32_t tokens = GENERATE(16U, 37U, 129U, 257U, 1000U);
    const uint32_t strips = GENERATE(1U, 4008U);
    CAPTURE(tokens, strips);

    const uint32_t block = tile_block_tokens(tokens, strips, 16);
    CHECK((block > 0 && block <= kTileBlockTokens && block % (2 * kTileTokens) == 0));
}

TEST_CASE("blocks are halved only where workers are short of tasks") {
    using namespace backplane::cpu;
    CHECK(tile_block_tokens(512, 64, 16) == 128);
    CHECK(tile_block_tokens(512, 256, 16) == 256);
    CHECK(tile_block_tokens(512, 64, 2) == 256);
}
