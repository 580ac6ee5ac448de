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
                fmt::format("an id below {}, the vocab_size of config.json", entries_.size()));
        }
        entries_[id.token_id()] = {static_cast<uint32_t>(texts_.size()), type};
        texts_.push_back(text);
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

void put_added_token(const JsonNode &token, bool is_sentencepiece, TokenTable &table) {
    for (const char *option : {"single_word", "lstrip", "rstrip"}) {
        token[option].require_default(false);
    }
    std::string text = token["content"].text();
    // Publishers often leave the markers of their chat format unflagged.
    if (token["special"].flag_or(false) || (text.starts_with("<|") && text.ends_with("|>"))) {
        table.put(token["id"], text, TokenType::control);
    } else {
        table.put(token["id"], is_sentencepiece ? replace_all(text, space_mark, " ") : text,
                  TokenType::user_defined);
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
// scores that choose alike. The true ones are only in tokenizer.model.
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

    const Pipeline pipeline = recognize_pipeline(tokenizer);
    const bool is_sentencepiece = pipeline.byte_level == nullptr;
    for (const JsonNode &token : tokenizer["added_tokens"].members()) {
        put_added_token(token, is_sentencepiece, table);
    }

    metadata.set("tokenizer.ggml.model", is_sentencepiece ? "llama" : "gpt2");
    metadata.set("tokenizer.ggml.pre",
                 is_sentencepiece ? "default" : pipeline.byte_level->names.front());
    metadata.set("tokenizer.ggml.tokens", table.spellings());
    if (is_sentencepiece) {
        metadata.set("tokenizer.ggml.scores",
                     scores_from_merges(metadata.get_strings("tokenizer.ggml.tokens"), merges));
    }
    metadata.set("tokenizer.ggml.token_type", table.types(is_sentencepiece));
    if (!is_sentencepiece) {
        metadata.set("tokenizer.ggml.merges", std::move(merges));
    }
    return pipeline;
}

} // namespace backplane::huggingface
