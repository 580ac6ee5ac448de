#include "sentencepiece_model.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <unordered_set>

#include "file.hpp"
#include "file_error.hpp"
#include "foreign_file.hpp"
#include "json_file.hpp"

namespace backplane::huggingface {
namespace {

constexpr size_t max_piece_bytes = 512;

// A field has either a value or bytes, which are a string or another message.
struct ProtoField {
    uint64_t number = 0;
    uint64_t value = 0;
    std::string_view bytes;
};

FileError not_sentencepiece(const std::filesystem::path &path) {
    return {path, "it is damaged, or no model of SentencePiece; download it again, or the model's "
                  "tokenizer.json"};
}

class ProtoReader {
public:
    ProtoReader(std::string_view message, const std::filesystem::path &path)
        : rest_(message), path_(path) {}

    std::optional<ProtoField> next() {
        if (rest_.empty()) {
            return std::nullopt;
        }
        const uint64_t tag = varint();
        ProtoField field{.number = tag >> 3};
        switch (tag & 7) {
        case 0:
            field.value = varint();
            break;
        case 1:
            std::memcpy(&field.value, take(8).data(), 8);
            break;
        case 2:
            field.bytes = take(varint());
            break;
        case 5:
            std::memcpy(&field.value, take(4).data(), 4);
            break;
        default:
            throw not_sentencepiece(path_);
        }
        return field;
    }

private:
    std::string_view take(uint64_t count) {
        if (count > rest_.size()) {
            throw not_sentencepiece(path_);
        }
        const std::string_view taken = rest_.substr(0, count);
        rest_.remove_prefix(count);
        return taken;
    }

    uint64_t varint() {
        uint64_t value = 0;
        for (int shift = 0; shift < 64; shift += 7) {
            const uint64_t byte = static_cast<uint8_t>(take(1)[0]);
            value |= (byte & 127) << shift;
            if (byte < 128) {
                return value;
            }
        }
        throw not_sentencepiece(path_);
    }

    std::string_view rest_;
    const std::filesystem::path &path_;
};

// Returns the last field of that number, or else one with the `usual` value.
ProtoField proto_field(std::string_view message, const std::filesystem::path &path, uint64_t number,
                       uint64_t usual = 0) {
    ProtoField found{.value = usual};
    for (ProtoReader reader(message, path); const auto field = reader.next();) {
        found = field->number == number ? *field : found;
    }
    return found;
}

SentencePieceModel::Piece read_piece(std::string_view message, const std::filesystem::path &path) {
    const std::string_view text = proto_field(message, path, 1).bytes;
    const auto score =
        std::bit_cast<float>(static_cast<uint32_t>(proto_field(message, path, 2).value));
    const uint64_t type = proto_field(message, path, 3, 1).value; // GGUF took over its numbers.
    if (text.empty() || std::isnan(score) || type < 1 || type > 6) {
        throw not_sentencepiece(path);
    }
    if (text.size() > max_piece_bytes) {
        throw FileError(path, "the piece {} is beyond the limit of {} bytes", quoted_excerpt(text),
                        max_piece_bytes);
    }
    return {std::string(text), score, static_cast<TokenType>(type)};
}

} // namespace

SentencePieceModel::SentencePieceModel(const std::filesystem::path &path, size_t max_pieces) {
    const InputFile file(path);
    if (file.size() > max_json_bytes) {
        throw FileError(path, "a vocabulary beyond the limit of {} MiB", max_json_bytes >> 20);
    }
    refuse_foreign_file(file);
    const std::string message = file.read_text(0, file.size());
    for (ProtoReader reader(message, path); const auto field = reader.next();) {
        if (field->number != 1) {
            continue;
        }
        // The small Gemma 3 models have no row for their tokenizer's last marker.
        if (Piece piece = read_piece(field->bytes, path); pieces.size() < max_pieces) {
            pieces.push_back(std::move(piece));
        } else if (piece.type == TokenType::normal) {
            throw FileError(path,
                            "it has more pieces than the {} rows of the token embeddings; "
                            "download all the files of one model again",
                            max_pieces);
        }
    }

    const std::string_view trainer = proto_field(message, path, 2).bytes;
    const std::string_view normalizer = proto_field(message, path, 3).bytes;
    if (pieces.empty() || trainer.empty() || normalizer.empty()) {
        throw not_sentencepiece(path);
    }
    const auto require = [&](bool holds, std::string_view setting) {
        if (!holds) {
            throw FileError(path,
                            "only a vocabulary with {} is supported; download the model's "
                            "tokenizer.json",
                            setting);
        }
    };
    require(proto_field(trainer, path, 3, 1).value == 2, "the model_type BPE");
    require(proto_field(trainer, path, 35).value != 0, "byte_fallback");
    require(proto_field(trainer, path, 24).value == 0, "no treat_whitespace_as_suffix");
    require(proto_field(normalizer, path, 2).bytes.empty(), "the normalization_rule_name identity");
    require(proto_field(normalizer, path, 4, 1).value == 0, "no remove_extra_whitespaces");
    require(proto_field(normalizer, path, 5, 1).value != 0, "escape_whitespaces");
    adds_space = proto_field(normalizer, path, 3, 1).value != 0;

    // Gemma lists its runs of spaces as words of the user's, with scores that merge them first.
    for (Piece &piece : pieces) {
        if (piece.type == TokenType::user_defined &&
            piece.text.find(space_mark) != std::string::npos) {
            piece.type = TokenType::normal;
        }
    }
}

StringList SentencePieceModel::merges() const {
    std::unordered_set<std::string_view> known;
    std::vector<const Piece *> ranked;
    for (const Piece &piece : pieces) {
        if (piece.type == TokenType::normal) {
            known.insert(piece.text);
            ranked.push_back(&piece);
        }
    }
    // Among equal scores the longer piece comes first, so that a run of spaces grows from its left.
    std::ranges::stable_sort(ranked, std::greater(), [](const Piece *piece) {
        return std::pair(piece->score, piece->text.size());
    });

    StringList list;
    for (const Piece *piece : ranked) {
        const std::string_view text = piece->text;
        for (size_t cut = text.size() - 1; cut > 0; --cut) {
            if (known.contains(text.substr(0, cut)) && known.contains(text.substr(cut))) {
                list.push_back(fmt::format("{} {}", text.substr(0, cut), text.substr(cut)));
            }
        }
    }
    return list;
}

} // namespace backplane::huggingface
