#include "metadata_flags.hpp"

#include <algorithm>
#include <span>

#include "words.hpp"

namespace backplane {
namespace {

Metadata::Entry parse_override(const std::string &text) {
    const size_t equals = text.find('=');
    const size_t colon = text.find(':', equals);
    if (equals != 0 && colon != std::string::npos) {
        const std::string key = text.substr(0, equals);
        const std::string type = text.substr(equals + 1, colon - equals - 1);
        const std::string value = text.substr(colon + 1);
        if (type == "int") {
            const auto number = CommandLine::parse_value<int64_t>(value);
            const auto bytes = std::as_bytes(std::span(&number, 1));
            return {key, {.type = ValueType::i64, .numbers = {bytes.begin(), bytes.end()}}};
        }
        if (type == "float") {
            return {key, Value::of(CommandLine::parse_value<float>(value))};
        }
        if (const auto flag = CommandLine::parse_switch(value); flag && type == "bool") {
            return {key, Value::of(*flag)};
        }
        if (type == "str") {
            return {key, Value::of(std::string_view(value))};
        }
    }
    throw UsageError("'" + text + "' is not KEY=TYPE:VALUE, where TYPE is int, float, bool or str");
}

// A comma belongs to a string unless another key follows it.
std::vector<std::string> split_overrides(const std::string &list) {
    std::vector<std::string> entries;
    for (const std::string &piece : split_list(list, ',')) {
        if (entries.empty() || piece.find('=') != std::string::npos) {
            entries.push_back(piece);
        } else {
            entries.back() += ',' + piece;
        }
    }
    return entries;
}

} // namespace

MetadataFlags::MetadataFlags(CommandLine &line) {
    line.add({"--override-kv", "KEY=TYPE:VALUE,...",
              "Change the model's metadata; TYPE is int, float, bool or str (repeatable)",
              [this](const std::string &list) {
                  std::ranges::transform(split_overrides(list), std::back_inserter(overrides_),
                                         parse_override);
              }});
    line.add({"--rope-scaling", "none|linear|yarn", "How RoPE is stretched (default: the model's)",
              [this](const std::string &text) {
                  if (text != "none" && text != "linear" && text != "yarn") {
                      throw UsageError("'" + text + "' is not none, linear or yarn");
                  }
                  rope_.push_back({"scaling.type", Value::of(std::string_view(text))});
              }});

    // As in llama.cpp, a number that is not above 0 leaves the model's own.
    const auto sets = [this](const char *key, bool inverts = false) {
        return [this, key, inverts](const std::string &text) {
            if (const auto number = CommandLine::parse_value<float>(text); number > 0) {
                rope_.push_back({key, Value::of(inverts ? 1 / number : number)});
            }
        };
    };
    line.add({"--rope-scale", "X", "Stretch the context X times", sets("scaling.factor")});
    line.add({"--rope-freq-scale", "X", "Stretch it 1/X times", sets("scaling.factor", true)});
    line.add({"--rope-freq-base", "X", "The base of RoPE's frequencies", sets("freq_base")});
    line.add({"--yarn-orig-ctx", "N", "The context that YaRN stretches",
              [this](const std::string &text) {
                  if (const auto count = CommandLine::parse_value<uint32_t>(text); count != 0) {
                      rope_.push_back({"scaling.original_context_length", Value::of(count)});
                  }
              }});
    line.add({"--yarn-beta-fast", "X", "YaRN leaves pairs that turn more often as they are",
              sets("scaling.yarn_beta_fast")});
    line.add({"--yarn-beta-slow", "X", "YaRN slows pairs that turn less often fully",
              sets("scaling.yarn_beta_slow")});
}

void MetadataFlags::apply(Metadata &metadata) const {
    for (const auto &[key, value] : overrides_) {
        metadata.set(key, value);
    }
    if (rope_.empty()) {
        return;
    }
    const std::string family = metadata.get<std::string>("general.architecture") + '.';
    for (const auto &[key, value] : rope_) {
        metadata.set(family + "rope." + key, value);
    }

    // YaRN lengthens the context that the model can take.
    const std::string scaling = family + "rope.scaling.";
    if (metadata.find<std::string>(scaling + "type") == "yarn") {
        const auto context = metadata.get<uint32_t>(family + "context_length");
        const auto original =
            metadata.find<uint32_t>(scaling + "original_context_length").value_or(context);
        const double stretched =
            double{metadata.find<float>(scaling + "factor").value_or(1)} * original;
        metadata.set(scaling + "original_context_length", original);
        metadata.set(family + "context_length",
                     static_cast<uint32_t>(std::clamp<double>(stretched, context, UINT32_MAX)));
    }
}

} // namespace backplane
