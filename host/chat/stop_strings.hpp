// Ends a stream of text just before the first stop string that it contains.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace backplane {

// A control token prints nothing. To a stop string that contains its whole name it reads as that
// name, and to any other it is invisible.
class StopStrings {
public:
    // Empty strings are ignored.
    explicit StopStrings(const std::vector<std::string> &stops);

    bool has_stopped() const { return !met_.empty(); }

    // Returns the stop string that has ended the text, or an empty one.
    const std::string &met() const { return met_; }

    // Each returns the text that is now sure to come before any stop string.
    std::string push(std::string_view text) { return advance(text, false); }
    std::string push_control_token(std::string_view name) { return advance(name, true); }

    // Returns the text that was held back because a stop string might have begun with it. The
    // search then starts afresh.
    std::string finish();

private:
    struct Search {
        std::string stop;
        std::string matched{};         // the end of the stream, as far as `stop` begins with it
        std::vector<size_t> offsets{}; // for each byte of that, its place in the printed text
    };

    std::string advance(std::string_view bytes, bool is_control_token);

    std::vector<Search> searches_;
    std::string held_;
    size_t released_ = 0; // how many bytes of the printed text come before `held_`
    std::string met_;
};

} // namespace backplane
