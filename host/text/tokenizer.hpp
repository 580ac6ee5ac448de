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

namespace backplane {

// Keeps no reference to the metadata. Copies are cheap, and any thread may use any of them.
class Tokenizer {
public:
    struct EncodeOptions {
        // Only if the model wants one, and the text has none. Also governs the EOS that a few
        // models want after every text.
        bool add_bos = true;
        bool parse_special = false; // whether "<s>" and the like stand for their control tokens

        // If set, parse_special holds only at the places in the text for which this is true.
        // Elsewhere a control token's name is plain text, and merges with its neighbours.
        std::function<bool(size_t offset, size_t length)> allows_control;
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

    size_t size() const;
    std::optional<int32_t> bos() const;
    std::optional<int32_t> eos() const;
    bool adds_bos() const;
    bool ends_generation(int32_t id) const;

    // The tokens that must never be sampled, in ascending order. All are in the vocabulary.
    std::span<const int32_t> suppressed() const;

private:
    struct Parts;
    std::shared_ptr<const Parts> parts_;
};

} // namespace backplane
