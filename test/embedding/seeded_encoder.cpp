#include "seeded_encoder.hpp"

#include <cmath>

#include "seeded_model.hpp"
#include "seeded_random.hpp"
#include "seeded_tensors.hpp"
#include "test_files.hpp"

namespace backplane::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// Lists tensors under transformers' names, with ranges that keep the activations near 1.
struct EncoderInventory {
    void linear(const std::string &name, uint64_t inputs, uint64_t outputs, bool has_bias = true) {
        const double spread = std::sqrt(3.0 / static_cast<double>(inputs));
        tensors.push_back({prefix + name + ".weight", {outputs, inputs}, 0, spread});
        if (has_bias) {
            tensors.push_back({prefix + name + ".bias", {outputs}, 0, 0.3});
        }
    }

    void norm(const std::string &name) {
        tensors.push_back({prefix + name + ".weight", {width}, 1, 0.3});
        tensors.push_back({prefix + name + ".bias", {width}, 0, 0.2});
    }

    void table(const std::string &name, uint64_t rows) {
        tensors.push_back(
            {prefix + "embeddings." + name + "_embeddings.weight", {rows, width}, 0, 1});
    }

    void bert_layer(const std::string &name, uint64_t hidden) {
        for (const char *part : {"self.query", "self.key", "self.value", "output.dense"}) {
            linear(name + "attention." + part, width, width);
        }
        norm(name + "attention.output.LayerNorm");
        linear(name + "intermediate.dense", width, hidden);
        linear(name + "output.dense", hidden, width);
        norm(name + "output.LayerNorm");
    }

    void nomic_layer(const std::string &name, uint64_t hidden) {
        linear(name + "attn.Wqkv", width, 3 * width, false);
        linear(name + "attn.out_proj", width, width, false);
        norm(name + "norm1");
        linear(name + "mlp.fc11", width, hidden, false);
        linear(name + "mlp.fc12", width, hidden, false);
        linear(name + "mlp.fc2", hidden, width, false);
        norm(name + "norm2");
    }

    uint64_t width = 0;
    std::string prefix{};
    std::vector<SeededTensor> tensors{};
};

std::vector<SeededTensor> encoder_tensors(const Json &config) {
    const std::string type = config.at("model_type");
    const bool classifies =
        config.at("architectures")[0].get<std::string>().ends_with("Classification");
    EncoderInventory list{.width = config.at("hidden_size")};
    if (type == "qwen3" || type == "gemma3_text") {
        list.tensors = seeded_tensors(JsonNode::parse("config.json", config.dump()));
        if (classifies) {
            list.linear("score", list.width, 1, false);
        }
        return list.tensors;
    }

    list.prefix = !classifies ? "" : type == "bert" ? "bert." : "roberta.";
    list.table("word", config.at("vocab_size"));
    list.table("token_type", config.at("type_vocab_size"));
    const bool is_nomic = type == "nomic_bert";
    list.norm(is_nomic ? "emb_ln" : "embeddings.LayerNorm");
    for (int layer = 0; layer < config.at("num_hidden_layers"); ++layer) {
        if (is_nomic) {
            list.nomic_layer(fmt::format("encoder.layers.{}.", layer),
                             config.at("intermediate_size"));
        } else {
            list.bert_layer(fmt::format("encoder.layer.{}.", layer),
                            config.at("intermediate_size"));
        }
    }
    if (!is_nomic) {
        list.table("position", config.at("max_position_embeddings"));
        list.linear("pooler.dense", list.width, list.width);
    }
    list.prefix.clear();
    if (classifies && type != "bert") {
        list.linear("classifier.dense", list.width, list.width);
    }
    if (classifies) {
        list.linear(type == "bert" ? "classifier" : "classifier.out_proj", list.width, 1);
    }
    return list.tensors;
}

// Returns a few characters of several scripts, and then all words of up to three small letters.
std::vector<std::string> word_pieces() {
    std::vector<std::string> pieces = {".", ",", "?",  "!",  "T", "W",
                                       "é", "ß", "日", "本", "к", "т"};
    const size_t first_word = pieces.size();
    for (char letter = 'a'; letter <= 'z'; ++letter) {
        pieces.emplace_back(1, letter);
    }
    for (size_t index = first_word; pieces[index].size() < 3; ++index) {
        for (char letter = 'a'; letter <= 'z'; ++letter) {
            pieces.push_back(pieces[index] + letter);
        }
    }
    return pieces;
}

Json added_tokens(const std::vector<std::string> &names) {
    Json list = Json::array();
    for (const std::string &name : names) {
        list.push_back({{"id", list.size()},
                        {"content", name},
                        {"special", true},
                        {"single_word", false},
                        {"lstrip", false},
                        {"rstrip", false},
                        {"normalized", false}});
    }
    return list;
}

// Pieces of up to two bytes also continue a word. A large vocabulary is filled up with numbers.
Json wordpiece_vocabulary(size_t size) {
    std::vector<std::string> tokens = {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"};
    Json tokenizer = {{"added_tokens", added_tokens(tokens)}};
    for (const std::string &piece : word_pieces()) {
        tokens.push_back(piece);
        if (piece.size() < 3) {
            tokens.push_back("##" + piece);
        }
    }
    for (size_t id = 0; id < size; ++id) {
        tokenizer["model"]["vocab"][id < tokens.size() ? tokens[id] : std::to_string(id)] = id;
    }
    return tokenizer;
}

Json unigram_vocabulary(size_t size) {
    const std::vector<std::string> special = {"<s>", "<pad>", "</s>", "<unk>", "<mask>"};
    Json tokens;
    for (const std::string &name : special) {
        tokens.push_back(Json::array({name, 0.0}));
    }
    SeededRandom random(1, "scores");
    tokens.push_back(Json::array({"▁", -4.0}));
    for (const std::string &piece : word_pieces()) {
        for (const std::string &token : {piece, "▁" + piece}) {
            if (tokens.size() < size) {
                tokens.push_back(Json::array({token, 4 * random.uniform() - 8}));
            }
        }
    }
    return {{"added_tokens", added_tokens(special)}, {"model", {{"vocab", tokens}}}};
}

void patch_json_file(const fs::path &path, const Json &changes) {
    Json document = fs::exists(path) ? Json::parse(read_file(path)) : Json();
    document.merge_patch(changes);
    write_file(path, document.dump());
}

// Each module is its type and its settings.
void write_modules(const Json &modules, const fs::path &folder) {
    Json list;
    const auto add = [&](const std::string &type, const std::string &path) {
        const char *package = type == "LogitScore" ? "cross_encoder.modules.logit_score" : "models";
        list.push_back({{"idx", list.size()},
                        {"name", std::to_string(list.size())},
                        {"path", path},
                        {"type", fmt::format("sentence_transformers.{}.{}", package, type)}});
    };
    add("Transformer", "");
    for (const Json &module : modules) {
        const std::string type = module.at(0);
        const std::string path = fmt::format("{}_{}", list.size(), type);
        add(type, path);
        if (module.size() == 1) {
            continue;
        }
        const Json &settings = module.at(1);
        fs::create_directory(folder / path);
        write_file(folder / path / "config.json", settings.dump());
        if (type == "Dense") {
            EncoderInventory dense;
            dense.linear("linear", settings.at("in_features"), settings.at("out_features"),
                         settings.at("bias"));
            write_seeded_weights(dense.tensors, folder / path / "model.safetensors", list.size());
        }
    }
    write_file(folder / "modules.json", list.dump());
}

} // namespace

void write_seeded_encoder(const Json &description, const fs::path &folder) {
    const Json &config = description.at("config.json");
    fs::create_directories(folder);
    const std::string kind = description.at("tokenizer.json").value("/model/type"_json_pointer, "");
    if (kind.empty()) {
        write_folder_without_weights(config.dump(), folder);
    } else {
        const auto make = kind == "WordPiece" ? wordpiece_vocabulary : unigram_vocabulary;
        write_file(folder / "tokenizer.json", make(config.at("vocab_size")).dump());
    }
    for (const auto &[name, content] : description.items()) {
        if (name.ends_with(".json")) {
            patch_json_file(folder / name, content);
        } else if (name.ends_with(".jinja")) {
            write_file(folder / name, content.get<std::string>());
        }
    }
    if (description.contains("modules")) {
        write_modules(description["modules"], folder);
    }
    write_seeded_weights(encoder_tensors(config), folder / "model.safetensors", 1);
}

} // namespace backplane::test
