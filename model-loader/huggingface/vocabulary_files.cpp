#include "vocabulary_files.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <sstream>
#include <unordered_map>
#include <unordered_set>

#include "base64.hpp"
#include "file.hpp"
#include "folder.hpp"
#include "foreign_file.hpp"
#include "pre_tokenizers.hpp"
#include "sentencepiece_model.hpp"
#include "spell_bytes.hpp"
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
        put(id.token_id(), text, type);
    }

    void put(uint32_t id, std::string_view text, TokenType type) {
        entries_[id] = {static_cast<uint32_t>(texts_.size()), type};
        texts_.push_back(text);
    }

    size_t size() const { return entries_.size(); }
    bool is_taken(uint32_t id) const { return entries_[id].type != TokenType::unused; }
    bool spells(uint32_t id, std::string_view text) const {
        return is_taken(id) && texts_[entries_[id].text] == text;
    }

    // Transformers looks for a token with a role in the text, even if no file lists it as added.
    // A single character stays text, since some models pad with "!".
    void mark_special(const std::vector<std::string_view> &texts) {
        const std::unordered_set<std::string_view> wanted(texts.begin(), texts.end());
        for (Entry &entry : entries_) {
            if (entry.type == TokenType::normal && texts_[entry.text].size() > 1 &&
                wanted.contains(texts_[entry.text])) {
                entry.type = TokenType::control;
            }
        }
    }

    // GGUF marks the tokens of WordPiece that begin a word, and not those that continue one.
    void mark_word_starts() {
        for (uint32_t id = 0; id < entries_.size(); ++id) {
            if (entries_[id].type == TokenType::normal) {
                const std::string text(texts_[entries_[id].text]);
                put(id, text.starts_with("##") ? text.substr(2) : std::string(space_mark) + text,
                    TokenType::normal);
            }
        }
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

void put_added_token(uint32_t id, const JsonNode &token, bool is_sentencepiece, TokenTable &table) {
    token["single_word"].require_default(false);
    const std::string text = token["content"].text();
    if (token["special"].flag_or(false) || token["control"].flag_or(false) || looks_special(text)) {
        table.put(id, text, TokenType::control);
    } else if (!is_sentencepiece || text.find(space_mark) == std::string::npos) {
        table.put(id, text, TokenType::user_defined);
    } else if (!table.is_taken(id)) { // else merges make it, as with Gemma's runs of spaces
        table.put(id, replace_all(text, space_mark, " "), TokenType::user_defined);
    }
}

using AddedTokens = std::map<uint32_t, JsonNode>; // by id

// Joins the list of tokenizer.json with the tokens that only tokenizer_config.json adds. The small
// Gemma 3 models share a tokenizer whose last token, for images, they have no row for.
AddedTokens added_tokens_of(const JsonNode &list, const JsonNode &more, const TokenTable &table) {
    AddedTokens tokens;
    for (const JsonNode &token : list.members()) {
        if (const uint32_t id = token["id"].token_id(); id < table.size()) {
            tokens[id] = token;
        }
    }
    for (const JsonNode &token : more.members()) {
        const std::string &key = token.key();
        uint32_t id = 0;
        if (const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
            error != std::errc() || end != key.data() + key.size()) {
            throw token.must_be("listed under the number of its token");
        }
        if (id < table.size() &&
            (!table.is_taken(id) || table.spells(id, token["content"].text()))) {
            tokens.emplace(id, token);
        }
    }
    return tokens;
}

void put_added_tokens(const AddedTokens &tokens, bool is_sentencepiece, TokenTable &table,
                      Metadata &metadata) {
    for (const auto &[id, token] : tokens) {
        put_added_token(id, token, is_sentencepiece, table);
    }
    for (const auto &[option, key] :
         {std::pair{"lstrip", strip_left_key}, std::pair{"rstrip", strip_right_key}}) {
        std::vector<int32_t> ids;
        for (const auto &[id, token] : tokens) {
            if (token[option].flag_or(false)) {
                ids.push_back(static_cast<int32_t>(id));
            }
        }
        if (!ids.empty()) {
            metadata.set(key, ids);
        }
    }
}

// Returns "left right", which newer files give as a pair.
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

void store_vocabulary(TokenTable &table, StringList merges, bool is_sentencepiece,
                      const SpecialTokens &special, Metadata &metadata) {
    table.mark_special(special.texts());

    metadata.set("tokenizer.ggml.model", is_sentencepiece ? "llama" : "gpt2");
    metadata.set("tokenizer.ggml.tokens", table.spellings());
    if (is_sentencepiece) {
        metadata.set("tokenizer.ggml.scores",
                     scores_from_merges(metadata.get_strings("tokenizer.ggml.tokens"), merges));
    }
    metadata.set("tokenizer.ggml.token_type", table.types(is_sentencepiece));
    metadata.set("tokenizer.ggml.merges", std::move(merges));
}

// Each line has a token's bytes in base64, a space, and its rank, which is also its id.
std::vector<std::string> read_ranked_tokens(const std::filesystem::path &path, size_t max_count) {
    const InputFile file(path);
    if (file.size() > max_json_bytes) {
        throw FileError(path, "a vocabulary beyond the limit of {} MiB", max_json_bytes >> 20);
    }
    refuse_foreign_file(file);
    std::istringstream lines(file.read_text(0, file.size()));
    std::vector<std::string> tokens;
    for (std::string encoded, rank; lines >> encoded; rank.clear()) {
        lines >> rank;
        const std::string bytes = from_base64(encoded).value_or("");
        if (bytes.empty() || bytes.size() > max_piece_bytes || tokens.size() == max_count ||
            rank != std::to_string(tokens.size())) {
            throw FileError(path,
                            "line {} must give token {} of at most {}, with 1 to {} bytes in "
                            "base64; download all the files of one model again",
                            tokens.size() + 1, tokens.size(), max_count, max_piece_bytes);
        }
        tokens.push_back(spell_bytes(bytes));
    }
    return tokens;
}

// Stores a vocabulary of WordPiece, or with scores one of Unigram.
void store_without_merges(TokenTable &table, std::optional<std::vector<float>> scores,
                          const SpecialTokens &special, Metadata &metadata) {
    table.mark_special(special.texts());
    metadata.set("tokenizer.ggml.model", scores ? "t5" : "bert");
    if (scores) {
        scores->resize(table.size());
        metadata.set("tokenizer.ggml.scores", *scores);
    } else {
        table.mark_word_starts();
    }
    metadata.set("tokenizer.ggml.tokens", table.spellings());
    metadata.set("tokenizer.ggml.token_type", table.types(false));
}

} // namespace

Pipeline read_tokenizer_json(const std::filesystem::path &path, uint32_t token_count,
                             const JsonNode &more_tokens, SpecialTokens &special,
                             Metadata &metadata) {
    TokenTable table(token_count);
    StringList merges;
    std::vector<float> scores;
    const auto take_token = [&](const JsonNode &entry) {
        if (!entry.is_array()) {
            table.put(entry, entry.key(), TokenType::normal);
            return;
        }
        // A Unigram vocabulary lists its tokens in their order, each with its score.
        const std::vector<JsonNode> pair = entry.members();
        if (pair.size() != 2 || scores.size() == table.size()) {
            throw entry.must_be(fmt::format("a token and its score, for up to {} tokens, the rows "
                                            "of the token embeddings",
                                            table.size()));
        }
        table.put(static_cast<uint32_t>(scores.size()), pair[0].text(), TokenType::normal);
        scores.push_back(static_cast<float>(pair[1].number(-1e30, 1e30)));
    };
    const auto take_merge = [&](const JsonNode &merge) { merges.push_back(merge_text(merge)); };
    const JsonNode tokenizer =
        JsonNode::read(path, {{{"model", "vocab"}, take_token}, {{"model", "merges"}, take_merge}});

    Pipeline pipeline = translate_pipeline(tokenizer);
    const bool is_sentencepiece = !pipeline.is_byte_level;
    put_added_tokens(added_tokens_of(tokenizer["added_tokens"], more_tokens, table),
                     is_sentencepiece, table, metadata);
    special.read_defaults(tokenizer["role_to_token"]);
    if (pipeline.subwords == Subwords::bpe) {
        store_vocabulary(table, std::move(merges), is_sentencepiece, special, metadata);
    } else if (pipeline.subwords == Subwords::unigram) {
        store_without_merges(table, std::move(scores), special, metadata);
    } else {
        store_without_merges(table, std::nullopt, special, metadata);
    }
    if (const JsonNode unknown = tokenizer["model"]["unk_id"]) {
        metadata.set("tokenizer.ggml.unknown_token_id", unknown.token_id());
    }
    return pipeline;
}

Pipeline read_tokenizer_model(const std::filesystem::path &folder, uint32_t token_count,
                              const JsonNode &settings, const SpecialTokens &special,
                              Metadata &metadata) {
    const SentencePieceModel model(folder / sentencepiece_file, token_count);
    TokenTable table(token_count);
    for (uint32_t id = 0; id < model.pieces.size(); ++id) {
        table.put(id, model.pieces[id].text, model.pieces[id].type);
    }
    const JsonNode added_tokens = settings["added_tokens_decoder"];
    put_added_tokens(added_tokens_of({}, added_tokens, table), true, table, metadata);
    if (!added_tokens) { // Older folders list them in a file of their own.
        for (const JsonNode &id : JsonNode::read_if_present(folder / added_tokens_file).members()) {
            if (id.token_id() < token_count && !table.is_taken(id.token_id())) {
                table.put(id, id.key(),
                          looks_special(id.key()) ? TokenType::control : TokenType::user_defined);
            }
        }
    }
    store_vocabulary(table, model.merges(), true, special, metadata);

    const std::string mark(space_mark);
    Pipeline pipeline{.steps = {{TextStep::Kind::replace, " ", mark}}};
    if (model.adds_space) { // With `legacy`, text gets one after each special token too.
        const bool is_legacy = settings["legacy"].flag_or(false);
        pipeline.steps.push_back(
            {.kind = is_legacy ? TextStep::Kind::prefix : TextStep::Kind::prefix_first,
             .text = mark});
    }
    return pipeline;
}

Pipeline read_tiktoken_model(const std::filesystem::path &path, uint32_t token_count,
                             const JsonNode &settings, const SpecialTokens &special,
                             Metadata &metadata) {
    // How text is cut into words is only in the Python code of the class.
    if (const JsonNode name = settings["tokenizer_class"];
        name.text_or("") != "TikTokenTokenizer") {
        throw name.must_be("Kimi's TikTokenTokenizer, unless the folder has a tokenizer.json");
    }
    const std::vector<std::string> tokens = read_ranked_tokens(path, token_count);
    TokenTable table(token_count);
    for (uint32_t id = 0; id < tokens.size(); ++id) {
        table.put(id, tokens[id], TokenType::normal);
    }
    put_added_tokens(added_tokens_of({}, settings["added_tokens_decoder"], table), false, table,
                     metadata);
    store_vocabulary(table, merges_that_make({tokens.begin(), tokens.end()}), false, special,
                     metadata);
    return {.steps = pre_tokenizer_named("kimi-k2").steps(), .is_byte_level = true};
}

} // namespace backplane::huggingface
