#include "sentencepiece_model.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <unordered_set>

#include <protozero/pbf_reader.hpp>

#include "file.hpp"
#include "file_error.hpp"
#include "foreign_file.hpp"
#include "json_file.hpp"

namespace backplane::huggingface {
namespace {

FileError not_sentencepiece(const std::filesystem::path &path) {
    return {path, "it is damaged, or no model of SentencePiece; download it again, or the model's "
                  "tokenizer.json"};
}

// Returns a reader at the last field that has this number and type, or nothing.
std::optional<protozero::pbf_reader> last_field(protozero::pbf_reader message, uint32_t number,
                                                protozero::pbf_wire_type type) {
    std::optional<protozero::pbf_reader> found;
    for (; message.next(number, type); message.skip()) {
        found = message;
    }
    return found;
}

// Returns a field that is a string or another message.
protozero::data_view bytes_field(protozero::data_view message, uint32_t number) {
    auto field = last_field(protozero::pbf_reader(message), number,
                            protozero::pbf_wire_type::length_delimited);
    return field ? field->get_view() : protozero::data_view("");
}

uint64_t number_field(protozero::data_view message, uint32_t number, uint64_t usual = 0) {
    auto field =
        last_field(protozero::pbf_reader(message), number, protozero::pbf_wire_type::varint);
    return field ? field->get_uint64() : usual;
}

SentencePieceModel::Piece read_piece(protozero::data_view message,
                                     const std::filesystem::path &path) {
    std::string text(bytes_field(message, 1));
    auto scored = last_field(protozero::pbf_reader(message), 2, protozero::pbf_wire_type::fixed32);
    const float score = scored ? scored->get_float() : 0;
    const uint64_t type = number_field(message, 3, 1); // GGUF took over its numbers.
    if (text.empty() || std::isnan(score) || type < 1 || type > 6) {
        throw not_sentencepiece(path);
    }
    if (text.size() > max_piece_bytes) {
        throw FileError(path, "the piece {} is beyond the limit of {} bytes", quoted_excerpt(text),
                        max_piece_bytes);
    }
    return {std::move(text), score, static_cast<TokenType>(type)};
}

} // namespace

SentencePieceModel::SentencePieceModel(const std::filesystem::path &path, size_t max_pieces) try {
    const InputFile file(path);
    if (file.size() > max_json_bytes) {
        throw FileError(path, "a vocabulary beyond the limit of {} MiB", max_json_bytes >> 20);
    }
    refuse_foreign_file(file);
    const std::string message = file.read_text(0, file.size());
    for (protozero::pbf_reader reader(message);
         reader.next(1, protozero::pbf_wire_type::length_delimited);) {
        // The small Gemma 3 models have no row for their tokenizer's last marker.
        if (Piece piece = read_piece(reader.get_view(), path); pieces.size() < max_pieces) {
            pieces.push_back(std::move(piece));
        } else if (piece.type == TokenType::normal) {
            throw FileError(path,
                            "it has more pieces than the {} rows of the token embeddings; "
                            "download all the files of one model again",
                            max_pieces);
        }
    }

    const protozero::data_view trainer = bytes_field(message, 2);
    const protozero::data_view normalizer = bytes_field(message, 3);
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
    require(number_field(trainer, 3, 1) == 2, "the model_type BPE");
    require(number_field(trainer, 35) != 0, "byte_fallback");
    require(number_field(trainer, 24) == 0, "no treat_whitespace_as_suffix");
    require(bytes_field(normalizer, 2).empty(), "the normalization_rule_name identity");
    require(number_field(normalizer, 4, 1) == 0, "no remove_extra_whitespaces");
    require(number_field(normalizer, 5, 1) != 0, "escape_whitespaces");
    adds_space = number_field(normalizer, 3, 1) != 0;

    // Gemma lists its runs of spaces as words of the user's, with scores that merge them first.
    for (Piece &piece : pieces) {
        if (piece.type == TokenType::user_defined &&
            piece.text.find(space_mark) != std::string::npos) {
            piece.type = TokenType::normal;
        }
    }
} catch (const protozero::exception &) {
    throw not_sentencepiece(path);
}

StringList SentencePieceModel::merges() const {
    std::vector<const Piece *> ranked;
    for (const Piece &piece : pieces) {
        if (piece.type == TokenType::normal) {
            ranked.push_back(&piece);
        }
    }
    // Among equal scores the longer piece comes first, so that a run of spaces grows from its left.
    std::ranges::stable_sort(ranked, std::greater(), [](const Piece *piece) {
        return std::pair(piece->score, piece->text.size());
    });
    std::vector<std::string_view> texts(ranked.size());
    std::ranges::transform(ranked, texts.begin(), &Piece::text);
    return merges_that_make(texts);
}

StringList merges_that_make(const std::vector<std::string_view> &tokens) {
    const std::unordered_set<std::string_view> known(tokens.begin(), tokens.end());
    StringList list;
    for (const std::string_view text : tokens) {
        for (size_t cut = text.size() - 1; cut > 0; --cut) {
            if (known.contains(text.substr(0, cut)) && known.contains(text.substr(cut))) {
                list.push_back(fmt::format("{} {}", text.substr(0, cut), text.substr(cut)));
            }
        }
    }
    return list;
}

} // namespace backplane::huggingface
