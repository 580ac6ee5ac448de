// The prompt that asks a model of code to fill in the middle of a file.
#pragma once

#include "chat_template.hpp"

namespace backplane {

struct Infill {
    struct File {
        std::string name;
        std::string text;
    };

    std::string prefix;
    std::string suffix;
    std::string middle;            // the start of the answer, which the model continues
    std::vector<File> other_files; // which the model sees first
};

// No byte of these texts becomes a marker. Throws std::invalid_argument if the vocabulary lacks the
// tokens of such a prompt, and PromptTooLong for more than `context` tokens.
TextPrompt make_infill_prompt(const Infill &infill, const Metadata &metadata,
                              const Tokenizer &tokenizer, size_t context);

} // namespace backplane
