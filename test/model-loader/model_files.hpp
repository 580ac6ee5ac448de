// Model files put together byte by byte, without the code under test.
#pragma once

#include <cstring>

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

inline const Tensor &tensor_named(const Model &model, const std::string &name) {
    const Tensor *tensor = model.find_tensor(name);
    if (!tensor) {
        throw std::runtime_error("the model has no tensor " + name);
    }
    return *tensor;
}

} // namespace backplane::test
