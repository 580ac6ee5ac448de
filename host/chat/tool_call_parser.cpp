#include "tool_call_parser.hpp"

#include <utility>

#include "partial_match.hpp"

namespace backplane {
namespace {

void push_steps(const ToolSet::Steps &steps, std::vector<const Step *> &path) {
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
        path.push_back(&*step);
    }
}

} // namespace

ToolCallParser::ToolCallParser(std::shared_ptr<const ToolSet> tools) : tools_(std::move(tools)) {
    if (tools_->format.place == ToolFormat::Place::start) {
        add_calls({});
    }
}

ReplyText ToolCallParser::push(std::string_view text) {
    rest_ = held_.append(text);
    while (object_ ? read_object() : paths_.empty() ? read_text() : read_step()) {
    }
    held_.erase(0, held_.size() - rest_.size());
    return std::exchange(output_, {});
}

ReplyText ToolCallParser::finish() {
    const std::string text = std::exchange(tentative_, {}) + std::exchange(held_, {});
    const bool is_text = call_count_ == 0 || paths_.empty();
    return {.answer = is_text ? tools_->unmarked(text) : ""};
}

bool ToolCallParser::read_text() {
    if (skips_space_) {
        rest_.remove_prefix(leading_spaces(rest_));
        skips_space_ = rest_.empty();
    }
    if (tools_->opening.empty()) {
        output_.answer += tools_->unmarked(std::exchange(rest_, {}));
        return false;
    }
    const std::string &word = tools_->opening.front().text;
    const size_t start = possible_start(rest_, word);
    const std::string_view text = without_trailing_spaces(rest_.substr(0, start));
    const bool opens = rest_.substr(start).starts_with(word);
    output_.answer += tools_->unmarked(text);
    rest_.remove_prefix(text.size());
    if (opens) {
        take(start - text.size());
        add_calls(tools_->opening);
    }
    return opens;
}

bool ToolCallParser::read_step() {
    unfold_paths();
    if (paths_.front().back() == nullptr && paths_.size() == 1) {
        paths_.clear();
        tentative_.clear();
        skips_space_ = true;
        return true;
    }
    // The grammar takes a longer gap before the first call for text.
    const size_t gap = leading_spaces(rest_);
    const bool allows_gap = gap <= max_gap_bytes || call_count_ > 0;
    bool may_match = false;
    const Path *placeholder = nullptr;
    for (const Path &path : paths_) {
        const Step *step = path.back();
        if (!step) {
            continue;
        }
        const size_t skipped = step->follows_gap && allows_gap ? gap : 0;
        const std::string_view text = rest_.substr(skipped);
        if (step->kind != Step::Kind::word) {
            placeholder = &path;
        } else if (text.starts_with(step->text)) {
            take(skipped + step->text.size());
            pass(*step);
            return true;
        } else {
            may_match = may_match || step->text.starts_with(text);
        }
    }
    if (may_match) {
        return false;
    }
    if (!placeholder) {
        give_up();
        return true;
    }
    return read_placeholder(*placeholder->back(), *placeholder);
}

bool ToolCallParser::read_placeholder(const Step &step, const Path &path) {
    if (step.kind == Step::Kind::value) {
        return read_value(path);
    }
    const size_t gap = step.follows_gap ? leading_spaces(rest_) : 0;
    const std::string_view text = rest_.substr(gap);
    if (step.kind == Step::Kind::arguments) {
        const bool has_keywords = tools_->format.notation == ToolFormat::Notation::keywords;
        if (text.starts_with(has_keywords ? '(' : '{')) {
            take(gap);
            begin_call();
            object_.emplace(tools_->format.notation, tools_->quote);
            pass(step);
        } else if (!text.empty()) {
            give_up();
        }
        return !text.empty();
    }

    const std::string &next_word = path[path.size() - 2]->text;
    size_t length =
        step.kind == Step::Kind::key
            ? text.find(next_word)
            : static_cast<size_t>(std::ranges::find_if_not(text, is_name_byte) - text.begin());
    if (length >= text.size()) {
        return false;
    }
    // The word after a name may be spelled with the bytes of names, as the colon in "name:0" is.
    if (const size_t end = text.substr(0, length).rfind(next_word);
        step.kind == Step::Kind::name && end < length && tools_->find(text.substr(0, end))) {
        length = end;
    }
    const std::string_view name = take(gap + length).substr(gap);
    if (step.kind == Step::Kind::name) {
        tool_ = tools_->find(name);
    } else if (step.kind == Step::Kind::key) {
        begin_member(tools_->unmarked(name));
    }
    if (tool_) {
        pass(step);
    } else {
        give_up();
    }
    return true;
}

bool ToolCallParser::read_object() {
    std::string json;
    const bool has_ended = object_->read(rest_, json);
    add_arguments(tools_->unmarked(json));
    if (has_ended) {
        object_.reset();
        is_in_arguments_ = false;
    }
    return has_ended;
}

// A value runs up to the words that end its member. It is held back until its type is sure.
bool ToolCallParser::read_value(const Path &path) {
    std::string ending;
    for (const Step *step = path.back() + 1; step != &tools_->member.back() + 1; ++step) {
        ending += step->text;
    }
    searched_ += possible_start(rest_.substr(searched_), ending);
    const bool has_ended = rest_.substr(searched_).starts_with(ending);
    if (!streams_string_ && !parameter_->may_be_no_string(rest_.substr(0, searched_))) {
        streams_string_ = true;
        add_arguments("\"");
    }
    if (streams_string_ || has_ended) {
        const std::string text = tools_->unmarked(take(std::exchange(searched_, 0)));
        add_arguments(streams_string_ ? json_escaped(text) : parameter_->to_json(text));
    }
    if (has_ended) {
        add_arguments(std::exchange(streams_string_, false) ? "\"" : "");
        is_repeated_member_ = false;
        pass(*path.back());
    }
    return has_ended;
}

void ToolCallParser::add_calls(const ToolSet::Steps &before) {
    for (const ToolSet::Steps &call : tools_->calls) {
        Path &path = paths_.emplace_back();
        push_steps(call, path);
        push_steps(before, path);
    }
}

// Gives each path a next step that reads something.
void ToolCallParser::unfold_paths() {
    if (paths_.front().empty()) { // A call has ended.
        paths_ = {{nullptr}};
        push_steps(tools_->closing, paths_.front());
        if (tools_->allows_parallel_calls) {
            add_calls(tools_->separator);
        }
    }
    const Step *step = paths_.front().back();
    if (step && step->kind == Step::Kind::arguments && !tools_->member.empty()) {
        if (!is_in_arguments_) {
            begin_call();
            add_arguments("{");
        }
        paths_ = {paths_.front(), paths_.front()};
        paths_.front().pop_back();
        push_steps(tools_->member, paths_.back());
    }
}

// Keeps the paths that had this step next, and moves them on.
void ToolCallParser::pass(const Step &step) {
    std::erase_if(paths_, [&](const Path &path) {
        return !path.back() || path.back()->kind != step.kind || path.back()->text != step.text;
    });
    for (Path &path : paths_) {
        path.pop_back();
    }
    // Members end where the text takes the path that has no more of them.
    const auto is_arguments = [](const Step *next) {
        return next && next->kind == Step::Kind::arguments;
    };
    if (is_in_arguments_ && !object_ && std::ranges::none_of(paths_.front(), is_arguments)) {
        add_arguments("}");
        is_in_arguments_ = false;
    }
}

std::string_view ToolCallParser::take(size_t length) {
    const std::string_view text = rest_.substr(0, length);
    rest_.remove_prefix(length);
    tentative_ += text;
    return text;
}

// The text has left the format, so what was read of it is text after all.
void ToolCallParser::give_up() {
    skips_space_ = std::ranges::any_of(paths_, [](const Path &path) { return !path.back(); });
    output_.answer += skips_space_ ? "" : tools_->unmarked(tentative_);
    tentative_.clear();
    paths_.clear();
}

void ToolCallParser::begin_call() {
    output_.calls.push_back({call_count_++, tool_->tool.name, "", tool_->tool.is_custom});
    is_in_arguments_ = true;
    custom_input_ = {};
    keys_.clear();
    tentative_.clear();
}

void ToolCallParser::begin_member(const std::string &key) {
    static const Parameter undeclared;
    const Parameter *declared = tool_->parameters.find(key);
    parameter_ = declared ? declared : &undeclared;
    is_repeated_member_ = !keys_.insert(key).second;
    add_arguments((keys_.size() == 1 ? "" : ", ") + json_string(key) + ": ");
}

void ToolCallParser::add_arguments(std::string_view json) {
    const bool is_custom = tool_->tool.is_custom;
    std::string text = is_custom ? custom_input_.push(json) : std::string(json);
    if (!text.empty() && !is_repeated_member_) {
        output_ += {.calls = {{call_count_ - 1, "", std::move(text), is_custom}}};
    }
    tentative_.clear();
}

} // namespace backplane
