#include "gguf.hpp"

#include <bit>
#include <unordered_set>

#include "file_error.hpp"
#include "header_reader.hpp"
#include "stored_tensor.hpp"

namespace backplane {
namespace {

constexpr uint64_t max_key_count = 1 << 16;
constexpr uint64_t max_tensor_offset = uint64_t{1} << 60; // keeps offset + size from overflowing

FileError damaged(const HeaderReader &header, const std::string &cause) {
    return {header.path(), "the file is damaged: {}; download it again", cause};
}

uint32_t read_version(HeaderReader &header) {
    const auto version = header.number<uint32_t>();
    if (version != 0 && (version & 0xffff) == 0) {
        throw FileError(header.path(), "this GGUF file is big-endian; download the usual, "
                                       "little-endian one");
    }
    if (version != 2 && version != 3) {
        throw FileError(header.path(),
                        "GGUF version {} is not supported; download the model as version 2 or 3",
                        version);
    }
    return version;
}

uint64_t read_count(HeaderReader &header, std::string_view things, uint64_t limit) {
    const auto count = header.number<uint64_t>();
    if (count > limit) {
        throw damaged(header,
                      fmt::format("it declares {} {}, and the limit is {}", count, things, limit));
    }
    return count;
}

std::string_view read_string(HeaderReader &header) {
    return header.bytes(header.number<uint64_t>());
}

ValueType read_value_type(HeaderReader &header, std::string_view key) {
    const auto type = header.number<uint32_t>();
    if (type > static_cast<uint32_t>(ValueType::f64)) {
        throw damaged(header,
                      fmt::format("key {} has the unknown type {}", quoted_excerpt(key), type));
    }
    return static_cast<ValueType>(type);
}

Value read_value(HeaderReader &header, std::string_view key) {
    Value value{.type = read_value_type(header, key)};
    uint64_t count = 1;
    if (value.type == ValueType::array) {
        value.is_array = true;
        value.type = read_value_type(header, key);
        count = header.number<uint64_t>();
    }
    if (value.type == ValueType::array) {
        throw FileError(header.path(), "key {} holds nested arrays, which are not supported",
                        quoted_excerpt(key));
    }
    if (value.type == ValueType::string) {
        header.require(count, sizeof(uint64_t));
        for (uint64_t i = 0; i < count; ++i) {
            value.strings.push_back(read_string(header));
        }
    } else {
        header.require(count, element_bytes(value.type));
        const std::string_view text = header.bytes(count * element_bytes(value.type));
        const auto bytes = std::as_bytes(std::span(text));
        value.numbers.assign(bytes.begin(), bytes.end());
    }
    return value;
}

Metadata read_metadata(HeaderReader &header, uint64_t key_count) {
    Metadata metadata;
    for (uint64_t i = 0; i < key_count; ++i) {
        const std::string key(read_string(header));
        if (metadata.contains(key)) {
            throw damaged(header, fmt::format("key {} occurs twice", quoted_excerpt(key)));
        }
        metadata.set(key, read_value(header, key));
    }
    return metadata;
}

struct TensorRecord {
    Tensor tensor;
    uint64_t offset = 0; // from the start of the data
};

TensorRecord read_tensor_record(HeaderReader &header, uint64_t alignment) {
    Tensor tensor{.name = std::string(read_string(header))};
    const auto rank = header.number<uint32_t>();
    if (rank > max_tensor_rank) {
        throw damaged(
            header, fmt::format("tensor {} has {} dimensions", quoted_excerpt(tensor.name), rank));
    }
    for (uint32_t i = 0; i < rank; ++i) {
        tensor.shape.push_back(header.number<uint64_t>());
    }
    tensor.type = header.number<uint32_t>();
    check_tensor_form(tensor, header.path());

    const auto offset = header.number<uint64_t>();
    if (offset > max_tensor_offset || offset % alignment != 0) {
        throw damaged(header, fmt::format("tensor {} cannot start at offset {}",
                                          quoted_excerpt(tensor.name), offset));
    }
    return {std::move(tensor), offset};
}

std::vector<Tensor> read_tensors(HeaderReader &header, uint64_t count, uint64_t alignment,
                                 const std::shared_ptr<const InputFile> &file) {
    std::vector<TensorRecord> records;
    std::unordered_set<std::string> names;
    uint64_t data_size = 0;
    for (uint64_t i = 0; i < count; ++i) {
        const auto &[tensor, offset] = records.emplace_back(read_tensor_record(header, alignment));
        if (!names.insert(tensor.name).second) {
            throw damaged(header,
                          fmt::format("tensor {} occurs twice", quoted_excerpt(tensor.name)));
        }
        data_size = std::max(data_size, offset + tensor.byte_count());
    }
    if (records.empty()) {
        return {}; // a bare vocabulary may end without padding
    }

    const uint64_t data_start = round_up(header.position(), alignment);
    check_file_is_whole(*file, data_start + data_size);
    std::vector<Tensor> tensors;
    for (auto &[tensor, offset] : records) {
        attach_tensor(tensor, file, data_start + offset);
        tensors.push_back(std::move(tensor));
    }
    return tensors;
}

} // namespace

uint64_t gguf_alignment(const Metadata &metadata, const std::filesystem::path &path) {
    const uint32_t alignment = metadata.find<uint32_t>("general.alignment").value_or(32);
    if (!std::has_single_bit(alignment)) {
        throw FileError(path, "general.alignment is {}, but must be a power of two", alignment);
    }
    return alignment;
}

Model read_gguf(const std::shared_ptr<const InputFile> &file) {
    HeaderReader header(*file);
    header.bytes(gguf_magic.size());
    Model model{.path = file->path(), .format = "gguf", .version = read_version(header)};
    const uint64_t tensor_count = read_count(header, "tensors", max_tensor_count);
    const uint64_t key_count = read_count(header, "keys", max_key_count);

    model.metadata = read_metadata(header, key_count);
    if (const auto parts = model.metadata.find<uint32_t>("split.count"); parts > 1U) {
        throw FileError(model.path,
                        "this is one of {} parts, and split models are not supported; join them "
                        "with `llama-gguf-split --merge`",
                        *parts);
    }
    model.tensors =
        read_tensors(header, tensor_count, gguf_alignment(model.metadata, model.path), file);
    return model;
}

} // namespace backplane
