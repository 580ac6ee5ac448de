#include "gguf_writer.hpp"

#include "gguf.hpp"

namespace backplane {
namespace {

struct Header {
    std::string bytes{gguf_magic};

    template <class Number>
    void number(Number value) {
        bytes.append(reinterpret_cast<const char *>(&value), sizeof value);
    }

    void string(std::string_view text) {
        number<uint64_t>(text.size());
        bytes += text;
    }

    void entry(std::string_view key, const Value &value) {
        string(key);
        if (value.is_array) {
            number(ValueType::array);
        }
        number(value.type);
        if (value.is_array) {
            number<uint64_t>(value.size());
        }
        for (size_t i = 0; i < value.strings.size(); ++i) {
            string(value.strings[i]);
        }
        bytes.append(reinterpret_cast<const char *>(value.numbers.data()), value.numbers.size());
    }

    void tensor_record(const Tensor &tensor, uint64_t offset) {
        string(tensor.name);
        number(static_cast<uint32_t>(tensor.shape.size()));
        for (const uint64_t extent : tensor.shape) {
            number(extent);
        }
        number(tensor.type);
        number(offset);
    }
};

} // namespace

GgufWriter::GgufWriter(const std::filesystem::path &path, const Metadata &metadata,
                       std::span<const Tensor> tensors)
    : file_(path) {
    constexpr uint32_t version = 3;
    const uint64_t alignment = gguf_alignment(metadata, path);

    Header header;
    header.number(version);
    header.number<uint64_t>(tensors.size());
    header.number<uint64_t>(metadata.entries().size());
    for (const auto &[key, value] : metadata.entries()) {
        header.entry(key, value);
    }
    uint64_t data_size = 0;
    for (const Tensor &tensor : tensors) {
        offsets_.push_back(data_size);
        header.tensor_record(tensor, data_size);
        data_size += round_up(tensor.byte_count(), alignment);
    }
    data_start_ = round_up(header.bytes.size(), alignment);

    // The last tensor is padded too. Writing the last byte makes all padding read as zeros.
    const std::byte zero{};
    file_.write(data_start_ + data_size - 1, {&zero, 1});
    file_.write(0, std::as_bytes(std::span(header.bytes)));
}

void GgufWriter::write(size_t tensor, uint64_t offset, std::span<const std::byte> data) {
    file_.write(data_start_ + offsets_.at(tensor) + offset, data);
}

} // namespace backplane
