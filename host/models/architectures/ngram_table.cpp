// The table has hundreds of millions of rows, of which a token needs a few. So no device gets it:
// the host reads those rows from the file, and gives them to the graph as an input.
#include <fmt/core.h>

#include "architectures.hpp"
#include "file.hpp"
#include "tensor_views.hpp"

namespace backplane {
namespace {

// The n-grams of each length, from 2 on, have as many heads. Each head has its own range of rows.
struct NgramTable {
    Tensor rows;                       // as f32
    std::vector<uint64_t> multipliers; // for a token, for the one before it, and so on
    std::vector<uint64_t> head_starts;
    std::vector<uint64_t> head_lengths;
    uint32_t heads_per_ngram;
    int32_t end_of_text;

    // No n-gram reaches back past the end of a text, and that token fills its remaining places.
    void look_up(std::span<const int32_t> recent, std::span<float> out) const {
        const uint64_t width = rows.shape[0];
        uint64_t hash = static_cast<uint64_t>(recent.back()) * multipliers[0];
        bool has_ended = false;
        for (size_t back = 1, head = 0; back < multipliers.size(); ++back) {
            has_ended = has_ended || back >= recent.size() ||
                        recent[recent.size() - 1 - back] == end_of_text;
            const int32_t token = has_ended ? end_of_text : recent[recent.size() - 1 - back];
            hash ^= static_cast<uint64_t>(token) * multipliers[back];
            for (; head < back * heads_per_ngram; ++head) {
                const uint64_t row = head_starts[head] + hash % head_lengths[head];
                rows.read(row * width * sizeof(float),
                          std::as_writable_bytes(out.subspan(head * width, width)));
            }
        }
    }
};

} // namespace

ValueId embed_ngrams(ModelBuilder &g) {
    constexpr uint64_t max_width = 1 << 20;
    const auto longest = g.parameter<uint32_t>("ple.ngram_size");
    const auto heads_per_ngram = g.parameter<uint32_t>("ple.heads_per_ngram");
    const uint64_t heads = (uint64_t{std::max(longest, 1U)} - 1) * heads_per_ngram;
    const NgramTable table{.rows = widened_to_f32(g.stored("per_layer_token_embd.weight")),
                           .multipliers = g.parameters<uint64_t>("ple.layer_multipliers", longest),
                           .head_starts = g.parameters<uint64_t>("ple.head_offsets", heads),
                           .head_lengths = g.parameters<uint64_t>("ple.head_vocab_sizes", heads),
                           .heads_per_ngram = heads_per_ngram,
                           .end_of_text = g.parameter<int32_t>("ple.eos_token_id")};
    const std::vector<uint64_t> &shape = table.rows.shape;
    if (shape.size() != 2 || heads == 0 || shape[0] > max_width / heads) {
        throw std::invalid_argument(
            fmt::format("{} is no matrix that gives each token from 1 to {} numbers",
                        table.rows.name, max_width));
    }
    for (size_t head = 0; head < heads; ++head) {
        const uint64_t length = table.head_lengths[head];
        if (length == 0 || length > shape[1] || table.head_starts[head] > shape[1] - length) {
            throw std::invalid_argument(
                fmt::format("head {} of its n-grams does not lie within the {} rows of {}", head,
                            shape[1], table.rows.name));
        }
    }
    return g.token_input("ngrams", static_cast<uint32_t>(heads * shape[0]), longest - 1,
                         [table](std::span<const int32_t> recent, uint32_t, std::span<float> row) {
                             InputFile::read_together([&] { table.look_up(recent, row); });
                         });
}

} // namespace backplane
