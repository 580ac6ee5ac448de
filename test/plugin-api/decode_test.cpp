// decode.h against the Python package gguf, whose results record_decoded_blocks.py wrote down.
#include <iterator>
#include <set>
#include <sstream>
#include <vector>

#include "backplane/decode.h"
#include "test_files.hpp"
#include "testing.hpp"

TEST_CASE("every weight type decodes as the gguf package decodes it") {
    std::set<bp_type> recorded;
    std::istringstream lines(backplane::test::read_file(DECODED_BLOCKS));
    for (std::string line; std::getline(lines, line);) {
        std::istringstream fields(line);
        std::string name;
        bp_type type = 0;
        size_t byte_count = 0;
        fields >> name >> type >> byte_count;
        INFO(name);

        std::vector<uint8_t> blocks(byte_count);
        for (uint8_t &byte : blocks) {
            unsigned number = 0;
            fields >> number;
            byte = number;
        }
        const std::vector<float> expected(std::istream_iterator<float>(fields), {});
        REQUIRE(bp_row_bytes(type, expected.size()) == byte_count);

        std::vector<float> weights(expected.size());
        CHECK(bp_decode(type, blocks.data(), weights.size(), weights.data()));
        CHECK(weights == expected);
        recorded.insert(type);
    }

    for (bp_type type = 0; type < 256; ++type) {
        INFO("type " << type);
        CHECK(recorded.contains(type) == (bp_traits(type).name != nullptr));
    }
}
