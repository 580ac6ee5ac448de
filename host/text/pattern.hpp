// A regular expression as a tokenizer.json writes it, which is for Oniguruma, run by PCRE2.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

namespace backplane {

class Pattern {
public:
    using Visitor = std::function<void(size_t start, size_t end)>;

    explicit Pattern(std::string_view source);

    // `text` is valid UTF-8. Matches come in order, do not overlap, and may be empty.
    void for_each_match(std::string_view text, const Visitor &visit) const;

private:
    struct Compiled;
    std::shared_ptr<const Compiled> compiled_;
};

} // namespace backplane
