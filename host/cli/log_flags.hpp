// The options that say which messages to write, and where.
#pragma once

#include "command_line.hpp"

namespace backplane {

class LogFlags {
public:
    explicit LogFlags(CommandLine &line);
    LogFlags(const LogFlags &) = delete;
    LogFlags &operator=(const LogFlags &) = delete;

private:
    void redirect() const;

    // These are llama.cpp's levels: errors, warnings, information, and then more.
    static constexpr int32_t usual_level = 3;
    int32_t level_ = usual_level;
    bool is_disabled_ = false;
    std::string file_;
};

} // namespace backplane
