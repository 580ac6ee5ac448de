#include <algorithm>
#include <random>

#include "stop_strings.hpp"
#include "testing.hpp"

namespace backplane::test {
namespace {

// Pieces in angle brackets are control tokens. A "¦" at the end shows that the text has stopped.
std::string text_before(const std::vector<std::string> &stops,
                        const std::vector<std::string> &pieces) {
    StopStrings stream(stops);
    std::string text;
    for (const std::string &piece : pieces) {
        text += piece.starts_with('<') ? stream.push_control_token(piece) : stream.push(piece);
    }
    return text + stream.finish() + (stream.has_stopped() ? "¦" : "");
}

TEST_CASE("a control token counts only for a stop string that has its whole name") {
    const std::vector<std::string> pieces = {"a", "b", "<end>", "c", "d"};
    CHECK(text_before({"<end>"}, pieces) == "ab¦");
    CHECK(text_before({"b<end>c"}, pieces) == "a¦");
    CHECK(text_before({"<end>d", "end", "<", ""}, pieces) == "abcd");
    CHECK(text_before({"<end>d", "bc"}, pieces) == "a¦");
    CHECK(text_before({"<end><end>"}, {"a", "<end>", "b", "<end>", "<end>", "c"}) == "ab¦");
}

TEST_CASE("a stop string is found however the text is cut") {
    std::mt19937 random(3);
    const auto letters = [&](size_t count) {
        std::string text(count, ' ');
        std::ranges::generate(text, [&] { return "ab"[random() % 2]; });
        return text;
    };
    for (int round = 0; round < 500; ++round) {
        const std::string stop = letters(1 + random() % 6);
        std::vector<std::string> pieces(8);
        std::string whole;
        for (std::string &piece : pieces) {
            whole += piece = letters(random() % 4);
        }
        const size_t found = whole.find(stop);
        REQUIRE(text_before({stop}, pieces) ==
                whole.substr(0, found) + (found == std::string::npos ? "" : "¦"));
    }
}

} // namespace
} // namespace backplane::test
