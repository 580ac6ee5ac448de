// Finds the calls of tools in an answer, as it arrives.
#pragma once

#include <memory>
#include <set>

#include "argument_readers.hpp"
#include "tool_set.hpp"

namespace backplane {

// It walks the steps of the format. A call is passed on once its arguments begin, and what turns
// out before then to be no call is text. The white space around calls is dropped.
class ToolCallParser {
public:
    explicit ToolCallParser(std::shared_ptr<const ToolSet> tools);

    // Takes marked text in whole characters. What may be the start of a call is held back.
    ReplyText push(std::string_view text);

    // Returns what was held back.
    ReplyText finish();

    // Returns whether the answer has calls, and the last one has all of its arguments.
    bool has_whole_calls() const { return call_count_ > 0 && !is_in_arguments_; }

private:
    // One way in which the text may go on. Its next step is the last, and null ends the calls.
    using Path = std::vector<const Step *>;

    // Each of these reads from `rest_`, and returns false if it must wait for more.
    bool read_text();
    bool read_step();
    bool read_placeholder(const Step &step, const Path &path);
    bool read_object();
    bool read_value(const Path &path);

    void add_calls(const ToolSet::Steps &before);
    void unfold_paths();
    void pass(const Step &step);
    std::string_view take(size_t length);
    void give_up();
    void begin_call();
    void begin_member(const std::string &key);
    void add_arguments(std::string_view json);

    std::shared_ptr<const ToolSet> tools_;
    std::string held_;
    std::string_view rest_; // of `held_`, during a call of push()
    ReplyText output_;

    std::vector<Path> paths_; // is empty in text
    std::string tentative_;   // what was read since text or arguments last went out
    bool skips_space_ = false;

    size_t call_count_ = 0;
    const ToolSet::Entry *tool_ = nullptr;
    bool is_in_arguments_ = false;
    std::optional<ObjectReader> object_;
    CustomInputReader custom_input_;

    // These serve the notation `members`.
    std::set<std::string> keys_; // of the call so far
    bool is_repeated_member_ = false;
    const Parameter *parameter_ = nullptr;
    bool streams_string_ = false;
    size_t searched_ = 0; // how many bytes of a value that is held back are known not to end it
};

} // namespace backplane
