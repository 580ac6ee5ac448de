// Model files put together byte by byte, without the code under test.
#pragma once

#include <cstring>
#include <map>

#include "backplane/decode.h"
#include "model.hpp"
#include "testing.hpp"

namespace backplane::test {

template <class Number>
std::string bytes_of(Number number) {
    return {reinterpret_cast<const char *>(&number), sizeof number};
}

inline std::string f32_bytes(const std::vector<float> &values) {
    return {reinterpret_cast<const char *>(values.data()), values.size() * sizeof(float)};
}

inline std::string gguf_string(const std::string &text) {
    return bytes_of<uint64_t>(text.size()) + text;
}

struct GgufBytes {
    uint32_t version = 3;
    std::vector<std::string> keys;
    std::vector<std::string> records;
    std::string data;

    GgufBytes &key(const std::string &name, uint32_t type, const std::string &value) {
        keys.push_back(gguf_string(name) + bytes_of(type) + value);
        return *this;
    }

    GgufBytes &part(uint16_t index, uint16_t count, int32_t tensor_count) {
        return key("split.no", 2, bytes_of(index))
            .key("split.count", 2, bytes_of(count))
            .key("split.tensors.count", 5, bytes_of(tensor_count));
    }

    GgufBytes &record(const std::string &name, const std::vector<uint64_t> &shape, uint32_t type,
                      uint64_t offset) {
        std::string bytes = gguf_string(name) + bytes_of(static_cast<uint32_t>(shape.size()));
        for (const uint64_t extent : shape) {
            bytes += bytes_of(extent);
        }
        records.push_back(bytes + bytes_of(type) + bytes_of(offset));
        return *this;
    }

    GgufBytes &tensor(const std::string &name, const std::vector<uint64_t> &shape,
                      const std::vector<float> &values) {
        data = padded(data);
        record(name, shape, BP_TYPE_F32, data.size());
        data += f32_bytes(values);
        return *this;
    }

    std::string file() const {
        std::string header = "GGUF" + bytes_of(version) + bytes_of<uint64_t>(records.size()) +
                             bytes_of<uint64_t>(keys.size());
        for (const auto &section : {keys, records}) {
            for (const std::string &entry : section) {
                header += entry;
            }
        }
        return padded(header) + data;
    }

    static std::string padded(const std::string &bytes) {
        return bytes + std::string((32 - bytes.size() % 32) % 32, '\0');
    }
};

// A LLaMA of one layer and four tokens, from before GGUF.
struct LegacyBytes {
    struct Record {
        std::vector<uint32_t> shape;
        uint32_t type;
        std::string data;
    };

    std::string magic = "tjgg";
    uint32_t version = 3;
    uint32_t width = 2;
    uint32_t heads = 1;
    uint32_t uncounted_tokens = 0; // that the header declares beyond the four
    uint32_t padding_tokens = 0;   // that follow the four
    float first_value = 0;
    std::map<std::string, Record> records = counting_from(first_value);

    static std::map<std::string, Record> counting_from(float first) {
        std::map<std::string, Record> all;
        for (const char *name : {"norm", "layers.0.attention_norm", "layers.0.ffn_norm"}) {
            all[name] = {{2}, BP_TYPE_F32, f32_bytes({first, first + 1})};
        }
        for (const char *name :
             {"tok_embeddings", "output", "layers.0.attention.wq", "layers.0.attention.wk",
              "layers.0.attention.wv", "layers.0.attention.wo", "layers.0.feed_forward.w1",
              "layers.0.feed_forward.w2", "layers.0.feed_forward.w3"}) {
            all[name] = {{2, 2}, BP_TYPE_F32, f32_bytes({first, first + 1, first + 2, first + 3})};
        }
        return all;
    }

    std::string file() const {
        const bool is_oldest = magic == "lmgg";
        std::string bytes = magic + (is_oldest ? "" : bytes_of(version));
        // The last is a summary of the types, and wrong.
        for (const uint32_t size :
             {4 + uncounted_tokens + padding_tokens, width, 32U, heads, 1U, 2U, 7U}) {
            bytes += bytes_of(size);
        }
        std::vector<std::string> tokens = {" ? ", "", "", " ab"};
        tokens.resize(tokens.size() + padding_tokens, "x");
        for (const std::string &token : tokens) {
            bytes += bytes_of<uint32_t>(token.size()) + token + (is_oldest ? "" : bytes_of(-1.0f));
        }
        for (const auto &[stem, record] : records) {
            const std::string name = stem + ".weight";
            bytes += bytes_of<uint32_t>(record.shape.size()) + bytes_of<uint32_t>(name.size()) +
                     bytes_of(record.type);
            for (const uint32_t extent : record.shape) {
                bytes += bytes_of(extent);
            }
            bytes += name;
            bytes = (magic == "tjgg" ? GgufBytes::padded(bytes) : bytes) + record.data;
        }
        return bytes;
    }
};

inline std::string stored_bytes(const Tensor &tensor) {
    std::string bytes(tensor.byte_count(), '\0');
    tensor.read(0, std::as_writable_bytes(std::span(bytes)));
    return bytes;
}

inline std::vector<float> values_of(const Tensor &tensor) {
    std::vector<float> values(tensor.element_count());
    bp_decode(tensor.type, stored_bytes(tensor).data(), values.size(), values.data());
    return values;
}

inline const Tensor &tensor_named(const Model &model, std::string_view name) {
    const Tensor *tensor = model.find_tensor(name);
    if (!tensor) {
        throw std::runtime_error("the model has no tensor " + std::string(name));
    }
    return *tensor;
}

} // namespace backplane::test
