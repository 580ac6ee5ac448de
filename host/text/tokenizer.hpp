// Text to token ids and back, as a model's metadata prescribes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "metadata.hpp"
#include "token_limit.hpp"

namespace backplane {

// Keeps no reference to the metadata. Copies are cheap, and any thread may use any of them.
class Tokenizer {
public:
    struct EncodeOptions {
        bool add_bos = true;        // only if the model wants one, and the text has none
        bool parse_special = false; // whether "<s>" and the like stand for their control tokens

        // If set, parse_special holds only at the places in the text for which this is true.
        // Elsewhere the name of a marker (see markers.hpp) is plain text, whatever its type.
        std::function<bool(size_t offset, size_t length)> allows_control;
        std::span<const int32_t> more_markers; // from markers_in()

        // Only if the model wants one after every text. Never for a prompt, which it would end.
        bool add_eos = false;

        // A text of more tokens than this throws PromptTooLong. One of far more does so before it
        // is tokenized whole.
        size_t context = SIZE_MAX;
    };

    // A special token under the name that a chat template knows it by, such as "pad_token".
    struct NamedToken {
        std::string name;
        std::string text;
    };

    explicit Tokenizer(const Metadata &metadata);

    // Takes any bytes, valid UTF-8 or not.
    std::vector<int32_t> encode(std::string_view text, const EncodeOptions &options) const;
    std::vector<int32_t> encode(std::string_view text) const { return encode(text, {}); }

    // The bytes that a token prints, which may be part of a character (see Utf8Stream). Empty for
    // control tokens and for ids beyond the vocabulary.
    std::string piece(int32_t id) const;

    // Like piece(), but control tokens give their names.
    std::string spelling(int32_t id) const;

    // Returns whether the token gives a prompt its structure (see markers.hpp).
    bool is_marker(int32_t id) const;

    // These return the token that the vocabulary spells so. The second finds only a marker.
    std::optional<int32_t> find(std::string_view name) const;
    std::optional<int32_t> find_marker(std::string_view name) const;

    size_t size() const;
    std::optional<int32_t> bos() const;
    std::optional<int32_t> eos() const;
    bool adds_bos() const;
    bool ends_generation(int32_t id) const;

    // The tokens that must never be sampled, in ascending order. All are in the vocabulary.
    std::span<const int32_t> suppressed() const;

    // A name occurs several times if it stands for a list.
    std::span<const NamedToken> named_tokens() const;

    // The tags of the vocabulary that a chat template spells, in ascending order. They are markers,
    // however unusual their names.
    std::vector<int32_t> markers_in(std::string_view source) const;

private:
    struct Parts;
    std::shared_ptr<const Parts> parts_;
};

} // namespace backplane
