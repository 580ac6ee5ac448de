#include "text_steps.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "file_error.hpp"

namespace backplane {
namespace {

constexpr size_t strings_per_step = 3;

constexpr auto kind_names = std::to_array<std::string_view>(
    {"nfc", "nfd", "nfkc", "nfkd", "lowercase", "map_characters", "spell_bytes", "prepend",
     "prefix", "prefix_first", "replace", "isolate", "cut_before", "cut_after", "remove", "keep"});
static_assert(kind_names.size() == static_cast<size_t>(TextStep::Kind::keep) + 1);

TextStep::Kind kind_named(std::string_view name) {
    const auto found = std::ranges::find(kind_names, name);
    if (found == kind_names.end()) {
        throw std::runtime_error(fmt::format("the model's tokenizer has the unknown step {}; look "
                                             "for a newer release of this program",
                                             quoted_excerpt(name)));
    }
    return static_cast<TextStep::Kind>(found - kind_names.begin());
}

} // namespace

void store_character_map(std::string_view bytes, Metadata &metadata) {
    const auto *first = reinterpret_cast<const std::byte *>(bytes.data());
    metadata.set(
        character_map_key,
        Value{.type = ValueType::u8, .is_array = true, .numbers = {first, first + bytes.size()}});
}

void store_text_steps(const std::vector<TextStep> &steps, Metadata &metadata) {
    StringList strings;
    for (const TextStep &step : steps) {
        strings.push_back(kind_names[static_cast<size_t>(step.kind)]);
        strings.push_back(step.pattern);
        strings.push_back(step.text);
    }
    metadata.set(text_steps_key, std::move(strings));
}

std::optional<std::vector<TextStep>> find_text_steps(const Metadata &metadata) {
    if (!metadata.contains(text_steps_key)) {
        return std::nullopt;
    }
    const StringList &strings = metadata.get_strings(text_steps_key);
    if (strings.size() % strings_per_step != 0 ||
        strings.size() > max_text_steps * strings_per_step) {
        throw std::runtime_error(
            fmt::format("the model's key {} must hold three strings for each of up to {} steps",
                        text_steps_key, max_text_steps));
    }
    std::vector<TextStep> steps;
    for (size_t i = 0; i < strings.size(); i += strings_per_step) {
        steps.push_back(
            {kind_named(strings[i]), std::string(strings[i + 1]), std::string(strings[i + 2])});
    }
    return steps;
}

} // namespace backplane
