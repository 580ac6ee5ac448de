#include "seeded_model.hpp"

#include <bit>
#include <numeric>

#include <nlohmann/json.hpp>

#include "file.hpp"
#include "seeded_random.hpp"
#include "seeded_tensors.hpp"
#include "test_files.hpp"

namespace backplane::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

uint64_t byte_count(const SeededTensor &tensor) {
    return std::accumulate(tensor.shape.begin(), tensor.shape.end(),
                           uint64_t{tensor.is_bytes ? 1U : 2U}, std::multiplies<>());
}

template <class Element>
void write_values(OutputFile &file, uint64_t start, const SeededTensor &tensor, uint64_t seed) {
    constexpr uint64_t at_once = 1 << 18;
    const uint64_t count = byte_count(tensor) / sizeof(Element);
    SeededRandom random(seed, tensor.name);
    std::vector<Element> elements;
    for (uint64_t first = 0; first < count; first += at_once) {
        elements.resize(std::min(at_once, count - first));
        for (Element &element : elements) {
            const double value = tensor.center + tensor.spread * random.uniform();
            element = sizeof(Element) == 1
                          ? static_cast<Element>(value)
                          : static_cast<Element>(
                                std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16);
        }
        file.write(start + first * sizeof(Element), std::as_bytes(std::span(elements)));
    }
}

// Byte-level vocabularies spell a byte as its own letter of Latin-1 if that is visible, and as the
// next letter beyond Latin-1 if not.
Json byte_tokens() {
    Json tokens;
    int spare = 256;
    for (int byte = 0; byte < 256; ++byte) {
        const bool is_visible = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        const Json letter = Json::parse(fmt::format(R"("\u{:04x}")", is_visible ? byte : spare++));
        tokens[letter.get<std::string>()] = byte;
    }
    return tokens;
}

void write_tokenizer(const fs::path &folder) {
    Json tokenizer = Json::parse(R"({
        "version": "1.0",
        "added_tokens": [{"id": 257, "content": "<|endoftext|>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
        "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
        "model": {"type": "BPE", "merges": ["\u0120 t"], "vocab": {"\u0120t": 256}}})");
    tokenizer["model"]["vocab"].update(byte_tokens());
    write_file(folder / "tokenizer.json", tokenizer.dump());
    write_file(folder / "tokenizer_config.json",
               R"({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"})");
}

} // namespace

void write_seeded_weights(const std::vector<SeededTensor> &tensors, const fs::path &path,
                          uint64_t seed) {
    Json records = {{"__metadata__", {{"format", "pt"}}}};
    uint64_t offset = 0;
    for (const SeededTensor &tensor : tensors) {
        records[tensor.name] = {{"dtype", tensor.is_bytes ? "U8" : "BF16"},
                                {"shape", tensor.shape},
                                {"data_offsets", {offset, offset + byte_count(tensor)}}};
        offset += byte_count(tensor);
    }
    std::string header = records.dump();
    header.resize((header.size() + 7) / 8 * 8, ' ');
    const uint64_t header_size = header.size();

    OutputFile file(path);
    file.write(0, std::as_bytes(std::span(&header_size, 1)));
    file.write(sizeof header_size, std::as_bytes(std::span(header)));
    offset = sizeof header_size + header_size;
    for (const SeededTensor &tensor : tensors) {
        (tensor.is_bytes ? write_values<uint8_t> : write_values<uint16_t>)(file, offset, tensor,
                                                                           seed);
        offset += byte_count(tensor);
    }
    file.commit();
}

void write_folder_without_weights(std::string_view config, const fs::path &folder) {
    write_file(folder / "config.json", config);
    write_tokenizer(folder);
}

void write_seeded_folder(std::string_view config, const fs::path &folder, uint64_t seed) {
    const std::vector<SeededTensor> tensors =
        seeded_tensors(JsonNode::parse("config.json", config));
    write_folder_without_weights(config, folder);
    write_seeded_weights(tensors, folder / "model.safetensors", seed);
}

std::string case_config(const std::string &name) {
    const Json file = Json::parse(read_file(BACKPLANE_ARCHITECTURE_CASES));
    Json config = file.at("cases").at(name);
    Json &text = config.contains("text_config") ? config["text_config"] : config;
    text.insert(file.at("common").begin(), file.at("common").end());
    return config.dump();
}

Model seeded_case(const std::string &name) {
    const TemporaryDirectory folder;
    write_seeded_folder(case_config(name), folder.path());
    return load_model(folder.path());
}

} // namespace backplane::test
