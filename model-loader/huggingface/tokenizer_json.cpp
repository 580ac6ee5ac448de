#include "tokenizer_json.hpp"

#include <algorithm>
#include <unordered_map>

#include "token_spelling.hpp"

namespace backplane::huggingface {
namespace {

// Tokens come in any order, and some ids have none.
class TokenTable {
public:
    explicit TokenTable(uint32_t size) : entries_(size) {}

    void put(const JsonNode &id, std::string_view text, TokenType type) {
        if (!id.is_index_below(entries_.size())) {
            throw id.must_be(
                fmt::format("an id below {}, the rows of the token embeddings", entries_.size()));
        }
        entries_[id.token_id()] = {static_cast<uint32_t>(texts_.size()), type};
        texts_.push_back(text);
    }

    bool has_room_for(const JsonNode &id) const { return id.token_id() < entries_.size(); }
    bool is_taken(const JsonNode &id) const {
        return entries_[id.token_id()].type != TokenType::unused;
    }

    StringList spellings() const {
        StringList list;
        for (const Entry &entry : entries_) {
            if (entry.type == TokenType::unused) {
                list.push_back(fmt::format("[PAD{}]", list.size()));
            } else {
                list.push_back(texts_[entry.text]);
            }
        }
        return list;
    }

    std::vector<int32_t> types(bool has_byte_tokens) const {
        std::vector<int32_t> list;
        for (const Entry &entry : entries_) {
            const bool is_byte = has_byte_tokens && entry.type != TokenType::unused &&
                                 byte_of_token(texts_[entry.text]);
            list.push_back(static_cast<int32_t>(is_byte ? TokenType::byte : entry.type));
        }
        return list;
    }

private:
    struct Entry {
        uint32_t text = 0; // in texts_
        TokenType type = TokenType::unused;
    };

    std::vector<Entry> entries_;
    StringList texts_;
};

// Publishers often leave the markers of their chat format unflagged.
bool looks_special(std::string_view text) {
    return (text.starts_with("<|") && text.ends_with("|>")) ||
           (text.starts_with("<｜") && text.ends_with("｜>"));
}

void put_added_token(const JsonNode &token, bool is_sentencepiece, TokenTable &table) {
    token["single_word"].require_default(false);
    const std::string text = token["content"].text();
    if (token["special"].flag_or(false) || looks_special(text)) {
        table.put(token["id"], text, TokenType::control);
    } else if (!is_sentencepiece || text.find(space_mark) == std::string::npos) {
        table.put(token["id"], text, TokenType::user_defined);
    } else if (!table.is_taken(
                   token["id"])) { // else merges make it, as with Gemma's runs of spaces
        table.put(token["id"], replace_all(text, space_mark, " "), TokenType::user_defined);
    }
}

void put_added_tokens(const JsonNode &list, bool is_sentencepiece, TokenTable &table,
                      Metadata &metadata) {
    std::vector<JsonNode> tokens = list.members();
    // The small Gemma 3 models share a tokenizer whose last token, for images, they have no row
    // for.
    std::erase_if(tokens, [&](const JsonNode &token) { return !table.has_room_for(token["id"]); });
    for (const JsonNode &token : tokens) {
        put_added_token(token, is_sentencepiece, table);
    }
    for (const auto &[option, key] :
         {std::pair{"lstrip", strip_left_key}, std::pair{"rstrip", strip_right_key}}) {
        std::vector<int32_t> ids;
        for (const JsonNode &token : tokens) {
            if (token[option].flag_or(false)) {
                ids.push_back(static_cast<int32_t>(token["id"].token_id()));
            }
        }
        if (!ids.empty()) {
            metadata.set(key, ids);
        }
    }
}

// "left right", which newer files give as a pair.
std::string merge_text(const JsonNode &merge) {
    if (merge.is_string()) {
        return merge.text();
    }
    const std::vector<JsonNode> pair = merge.members();
    if (pair.size() != 2) {
        throw merge.must_be("made of pairs");
    }
    return pair[0].text() + ' ' + pair[1].text();
}

// The file was made by listing SentencePiece's merges by falling score, so their order gives back
// scores that choose alike, for the programs that go by scores.
std::vector<float> scores_from_merges(const StringList &tokens, const StringList &merges) {
    std::unordered_map<std::string_view, size_t> ids;
    for (size_t id = 0; id < tokens.size(); ++id) {
        ids.emplace(tokens[id], id);
    }
    std::vector<float> scores(tokens.size(), -static_cast<float>(merges.size()));
    for (size_t rank = 0; rank < merges.size(); ++rank) {
        if (const auto made = ids.find(replace_all(merges[rank], " ", "")); made != ids.end()) {
            scores[made->second] = std::max(scores[made->second], -static_cast<float>(rank));
        }
    }
    return scores;
}

} // namespace

Pipeline read_tokenizer_json(const std::filesystem::path &path, uint32_t token_count,
                             Metadata &metadata) {
    TokenTable table(token_count);
    StringList merges;
    const auto take_token = [&](const JsonNode &id) {
        // A Unigram vocabulary is a list of pairs; it is refused below, by its type.
        if (!id.is_array()) {
            table.put(id, id.key(), TokenType::normal);
        }
    };
    const auto take_merge = [&](const JsonNode &merge) { merges.push_back(merge_text(merge)); };
    const JsonNode tokenizer =
        JsonNode::read(path, {{{"model", "vocab"}, take_token}, {{"model", "merges"}, take_merge}});

    Pipeline pipeline = translate_pipeline(tokenizer);
    const bool is_sentencepiece = !pipeline.is_byte_level;
    put_added_tokens(tokenizer["added_tokens"], is_sentencepiece, table, metadata);

    metadata.set("tokenizer.ggml.model", is_sentencepiece ? "llama" : "gpt2");
    metadata.set("tokenizer.ggml.tokens", table.spellings());
    if (is_sentencepiece) {
        metadata.set("tokenizer.ggml.scores",
                     scores_from_merges(metadata.get_strings("tokenizer.ggml.tokens"), merges));
    }
    metadata.set("tokenizer.ggml.token_type", table.types(is_sentencepiece));
    metadata.set("tokenizer.ggml.merges", std::move(merges));
    return pipeline;
}

} // namespace backplane::huggingface
