// The grammar of the calls that a model may write, in which all arguments are valid.
#pragma once

#include "tool_set.hpp"

namespace backplane {

// Returns a word as Lark matches it: by its token if it has one, or else by its text.
std::string lark_word(std::string_view word, std::optional<int32_t> token);

// Returns the grammar of one or more calls. With `allows_text` it also has the text that may come
// before them or in their place. Throws std::invalid_argument, which names the tool, if the schema
// of one cannot be enforced.
std::shared_ptr<const Grammar> compile_calls(const ToolSet &tools, bool allows_text,
                                             const GrammarCompiler &compiler);

} // namespace backplane
