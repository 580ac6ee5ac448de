#include "gguf.hpp"

#include <bit>
#include <optional>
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
    if (version < 1 || version > 3) {
        throw FileError(header.path(),
                        "GGUF version {} is not supported, only 1 to 3; download the model again, "
                        "or look for a newer release of this program",
                        version);
    }
    return version;
}

// Reads the fields whose form has changed over time.
class FieldReader : public HeaderReader {
public:
    explicit FieldReader(const InputFile &file) : HeaderReader(file) {
        bytes(gguf_magic.size());
        version_ = read_version(*this);
    }

    uint32_t version() const { return version_; }
    uint64_t size_bytes() const { return version_ == 1 ? sizeof(uint32_t) : sizeof(uint64_t); }
    uint64_t size() { return version_ == 1 ? number<uint32_t>() : number<uint64_t>(); }

    // Until early in version 2, llama.cpp counted a NUL into every string. The first one is a key,
    // and shows whether this file is of that kind.
    std::string_view string() {
        std::string_view text = bytes(size());
        if (!counts_nul_) {
            counts_nul_ = version_ <= 2 && text.ends_with('\0');
        }
        if (*counts_nul_ && text.ends_with('\0')) {
            text.remove_suffix(1);
        }
        return text;
    }

private:
    uint32_t version_ = 0;
    std::optional<bool> counts_nul_;
};

uint64_t read_count(FieldReader &header, std::string_view things, uint64_t limit) {
    const uint64_t count = header.size();
    if (count > limit) {
        throw damaged(header,
                      fmt::format("it declares {} {}, and the limit is {}", count, things, limit));
    }
    return count;
}

ValueType read_value_type(HeaderReader &header, std::string_view key) {
    const auto type = header.number<uint32_t>();
    if (type > static_cast<uint32_t>(ValueType::f64)) {
        throw damaged(header,
                      fmt::format("key {} has the unknown type {}", quoted_excerpt(key), type));
    }
    return static_cast<ValueType>(type);
}

Value read_value(FieldReader &header, std::string_view key) {
    Value value{.type = read_value_type(header, key)};
    uint64_t count = 1;
    if (value.type == ValueType::array) {
        value.is_array = true;
        value.type = read_value_type(header, key);
        count = header.size();
    }
    if (value.type == ValueType::array) {
        throw FileError(header.path(), "key {} holds nested arrays, which are not supported",
                        quoted_excerpt(key));
    }
    if (value.type == ValueType::string) {
        header.require(count, header.size_bytes());
        for (uint64_t i = 0; i < count; ++i) {
            value.strings.push_back(header.string());
        }
    } else {
        header.require(count, element_bytes(value.type));
        const std::string_view text = header.bytes(count * element_bytes(value.type));
        const auto bytes = std::as_bytes(std::span(text));
        value.numbers.assign(bytes.begin(), bytes.end());
    }
    return value;
}

Metadata read_metadata(FieldReader &header, uint64_t key_count) {
    Metadata metadata;
    for (uint64_t i = 0; i < key_count; ++i) {
        const std::string key(header.string());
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

TensorRecord read_tensor_record(FieldReader &header, uint64_t alignment,
                                const LoadOptions &options) {
    Tensor tensor{.name = std::string(header.string())};
    const auto rank = header.number<uint32_t>();
    if (rank > max_tensor_rank) {
        throw damaged(
            header, fmt::format("tensor {} has {} dimensions", quoted_excerpt(tensor.name), rank));
    }
    for (uint32_t i = 0; i < rank; ++i) {
        tensor.shape.push_back(header.size());
    }
    tensor.type = header.number<uint32_t>();
    if (!options.only_describes) {
        check_tensor_runs(tensor, header.path());
    }
    check_tensor_form(tensor, header.path());

    const auto offset = header.number<uint64_t>();
    if (offset > max_tensor_offset || offset % alignment != 0) {
        throw damaged(header, fmt::format("tensor {} cannot start at offset {}",
                                          quoted_excerpt(tensor.name), offset));
    }
    return {std::move(tensor), offset};
}

std::vector<Tensor> read_tensors(FieldReader &header, uint64_t count, uint64_t alignment,
                                 const std::shared_ptr<const InputFile> &file,
                                 const LoadOptions &options) {
    std::vector<TensorRecord> records;
    std::unordered_set<std::string> names;
    uint64_t data_size = 0;
    for (uint64_t i = 0; i < count; ++i) {
        const auto &[tensor, offset] =
            records.emplace_back(read_tensor_record(header, alignment, options));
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
        throw FileError(
            path, "general.alignment is {}, but must be a power of two; download the file again",
            alignment);
    }
    return alignment;
}

Model read_gguf(const std::shared_ptr<const InputFile> &file, const LoadOptions &options) {
    FieldReader header(*file);
    Model model{.path = file->path(),
                .format = "gguf",
                .version = header.version(),
                .files = {file->path()}};
    const uint64_t tensor_count = read_count(header, "tensors", max_tensor_count);
    const uint64_t key_count = read_count(header, "keys", max_key_count);

    model.metadata = read_metadata(header, key_count);
    model.tensors = read_tensors(header, tensor_count, gguf_alignment(model.metadata, model.path),
                                 file, options);
    return model;
}

} // namespace backplane
