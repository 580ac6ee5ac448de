// Any bytes, as a template, either render or end in the one kind of error.
#include "jinja/template.hpp"

using namespace backplane::jinja;

namespace {

Value message(std::string_view role, std::string_view content) {
    return Entries{{Text("role"), Text(role)}, {Text("content"), Text(content, true)}};
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    // A small budget leaves more time for other inputs.
    constexpr uint64_t steps = 20'000;
    static const Value question = message("user", " aé中\n\xff<s> ");
    static const Values messages = {question, message("assistant", "<think>a</think>b"), question};
    try {
        // The names are those that the seeds use.
        Template({reinterpret_cast<const char *>(data), size})
            .render({{"messages", messages},
                     {"people", messages},
                     {"person", question},
                     {"words", Values{Text("a"), Text("B", true)}},
                     {"wide", question.entries()[1].second},
                     {"add_generation_prompt", true}},
                    steps);
    } catch (const Error &) {
        return 0;
    }
    return 0;
}
