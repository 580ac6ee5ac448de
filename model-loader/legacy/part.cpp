#include "part.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include <fmt/format.h>

#include "gguf.hpp"
#include "header_reader.hpp"
#include "stored_tensor.hpp"

namespace backplane::legacy {
namespace {

constexpr uint32_t max_size = 1 << 24; // of the vocabulary, and of any side of a tensor
constexpr uint32_t max_token_bytes = 1 << 12;
constexpr uint32_t max_name_bytes = 64;

Container read_container(HeaderReader &reader) {
    const std::string magic(reader.bytes(4));
    if (magic == "lmgg") {
        return Container::ggml;
    }
    const auto version = reader.number<uint32_t>();
    if (magic == "fmgg" && version == 1) {
        return Container::ggmf;
    }
    if (magic == "tjgg" && version >= 1 && version <= 3) {
        return std::array{Container::ggjt_1, Container::ggjt_2, Container::ggjt_3}[version - 1];
    }
    throw not_llama(reader.path(), fmt::format("it has the unknown version {}", version));
}

uint32_t read_size(HeaderReader &reader, std::string_view what, uint32_t limit = max_size) {
    const auto size = reader.number<uint32_t>();
    if (size == 0 || size > limit) {
        throw not_llama(reader.path(), fmt::format("it declares {} {}, and the limit is 1 to {}",
                                                   size, what, limit));
    }
    return size;
}

Header read_sizes(HeaderReader &reader) {
    Header header{.container = read_container(reader),
                  .token_count = read_size(reader, "tokens"),
                  .width = read_size(reader, "values in an embedding")};
    // Whisper has 51,864 tokens or a few more, and 1,500 positions of audio where the width is.
    if (header.container == Container::ggml && header.token_count / 100 == 518 &&
        header.width == 1500) {
        throw FileError(reader.path(), "this is a Whisper speech model, not a language model; run "
                                       "it with whisper.cpp");
    }
    header.hidden_multiple = read_size(reader, "as the multiple of its hidden width");
    header.head_count = read_size(reader, "heads");
    header.layer_count = read_size(reader, "layers", max_tensor_count / 16);
    if (header.width % header.head_count != 0) {
        throw not_llama(reader.path(), fmt::format("{} heads cannot share a width of {}",
                                                   header.head_count, header.width));
    }
    reader.bytes(2 * sizeof(uint32_t)); // the size of a head, and a summary of the types
    return header;
}

// Judges by the two fields that open a record: the count of dimensions, and the name's length.
bool record_starts_at(const InputFile &file, uint64_t offset) {
    std::array<uint32_t, 2> fields{};
    if (offset + sizeof fields > file.size()) {
        return false;
    }
    file.read(offset, std::as_writable_bytes(std::span(fields)));
    return (fields[0] == 1 || fields[0] == 2) && fields[1] > 0 && fields[1] <= max_name_bytes;
}

void read_vocabulary(HeaderReader &reader, const InputFile &file, Header &header) {
    const bool has_scores = header.container != Container::ggml;
    reader.require(header.token_count - 1, sizeof(uint32_t));
    for (uint32_t id = 0; id < header.token_count; ++id) {
        // The first GPT4All files count a last token that they do not hold.
        const bool is_absent = !has_scores && id + 1 == header.token_count &&
                               record_starts_at(file, reader.position());
        const uint32_t length = is_absent ? 0 : reader.number<uint32_t>();
        if (length > max_token_bytes) {
            throw not_llama(file.path(), fmt::format("token {} has {} bytes", id, length));
        }
        header.tokens.push_back(reader.bytes(length));
        header.scores.push_back(has_scores ? reader.number<float>() : 0);
        if (std::isnan(header.scores.back())) {
            throw not_llama(file.path(), fmt::format("the score of token {} is no number", id));
        }
    }
}

// Its type is the file's number for it.
Tensor read_record(HeaderReader &reader) {
    const uint32_t rank = read_size(reader, "dimensions of a tensor", 2);
    const uint32_t name_length = read_size(reader, "bytes in a tensor's name", max_name_bytes);
    Tensor tensor{.type = reader.number<uint32_t>()};
    for (uint32_t i = 0; i < rank; ++i) {
        tensor.shape.push_back(read_size(reader, "values along a tensor"));
    }
    tensor.name = reader.bytes(name_length);
    return tensor;
}

class TensorReader {
public:
    TensorReader(std::shared_ptr<const InputFile> file, Container container, uint64_t position)
        : file_(std::move(file)), container_(container), position_(position) {}

    bool has_more() const { return position_ < file_->size(); }

    Tensor next() {
        HeaderReader reader(*file_, position_);
        Tensor tensor = read_record(reader);
        const uint64_t start = round_up(reader.position(), container_ < Container::ggjt_1 ? 1 : 32);
        if (is_early_q8_0(tensor, start)) {
            tensor.type = BP_TYPE_Q8_0;
        }
        if (const OldLayout *layout = find_old_layout(container_, tensor.type)) {
            return convert(std::move(tensor), *layout, start);
        }
        check_tensor_runs(tensor, file_->path());
        check_tensor_form(tensor, file_->path());
        attach_tensor(tensor, file_, start);
        position_ = start + tensor.byte_count();
        return tensor;
    }

private:
    // For a day, Q8_0 had the number that Q5_0 then took. Only the size of the data tells.
    bool is_early_q8_0(const Tensor &tensor, uint64_t start) const {
        const auto fits = [&](bp_type type) {
            const uint64_t end =
                start + find_old_layout(container_, type)->bytes_of(tensor.element_count());
            return end == file_->size() || record_starts_at(*file_, end);
        };
        return container_ == Container::ggjt_1 && tensor.type == BP_TYPE_Q5_0 &&
               !fits(BP_TYPE_Q5_0) && fits(BP_TYPE_Q8_0);
    }

    Tensor convert(Tensor tensor, const OldLayout &layout, uint64_t start) {
        tensor.type = layout.type;
        tensor.retired_type = layout.retired_type;
        check_tensor_form(tensor, file_->path());
        if (tensor.shape[0] % layout.block_length != 0) {
            throw not_llama(file_->path(), fmt::format("the rows of tensor {} are not whole blocks",
                                                       quoted_excerpt(tensor.name)));
        }
        position_ = start + layout.bytes_of(tensor.element_count());
        check_file_is_whole(*file_, position_);

        const ReadBytes read = [file = file_, start](uint64_t offset, std::span<std::byte> out) {
            file->read(start + offset, out);
        };
        const bool is_planar = container_ == Container::ggml &&
                               (layout.type == BP_TYPE_Q4_0 || layout.type == BP_TYPE_Q4_1) &&
                               file_is_planar(tensor, layout, read);
        return converted(std::move(tensor), layout, is_planar, read);
    }

    // The start of its first quantized matrix decides for the whole file.
    bool file_is_planar(const Tensor &tensor, const OldLayout &layout, const ReadBytes &read) {
        if (!is_planar_) {
            constexpr uint64_t sampled_weights = 1 << 17;
            const uint64_t weights =
                std::min(round_up(sampled_weights, tensor.shape[0]), tensor.element_count());
            std::vector<std::byte> rows(layout.bytes_of(weights));
            read(0, rows);
            is_planar_ = has_planar_rows(layout, rows, tensor.shape[0]);
        }
        return *is_planar_;
    }

    std::shared_ptr<const InputFile> file_;
    Container container_;
    uint64_t position_;
    std::optional<bool> is_planar_;
};

} // namespace

FileError not_llama(const std::filesystem::path &path, const std::string &cause) {
    return {path,
            "this file from before GGUF is damaged, or holds another model than LLaMA: {}; "
            "download the model as GGUF",
            cause};
}

Part read_part(const std::shared_ptr<const InputFile> &file) {
    HeaderReader reader(*file);
    Part part{.header = read_sizes(reader)};
    read_vocabulary(reader, *file, part.header);

    // There are nine in each layer, and then the embeddings, the last norm and the output.
    const size_t expected = size_t{9} * part.header.layer_count + 3;
    for (TensorReader tensors(file, part.header.container, reader.position());
         tensors.has_more();) {
        if (part.tensors.size() == expected) {
            throw not_llama(file->path(), fmt::format("it goes on after {} tensors", expected));
        }
        part.tensors.push_back(tensors.next());
    }
    if (!part.tensors.empty() && part.tensors.size() < expected) {
        throw FileError(file->path(),
                        "the file is incomplete: its {} bytes hold {} of the {} tensors that its "
                        "header describes; download it again",
                        file->size(), part.tensors.size(), expected);
    }
    return part;
}

} // namespace backplane::legacy
