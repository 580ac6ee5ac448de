#include "sampler.hpp"

#include <bit>
#include <cmath>
#include <cstring>

namespace backplane::vulkan {
namespace {

// This stands in for infinity, which shaders need not honour.
constexpr float kHugeScore = 1e30F;

// At a temperature of 1, a token that lies so far below the best weighs nothing. The bins span no
// more, so that one very low logit does not crowd all others into the first.
constexpr float kWidestBinSpan = 32;

// A workgroup pays for a whole histogram, so each takes more tokens once a step has this many.
constexpr uint32_t kEnoughSpans = 1024;

// The options of a step's rows as one block of words: a SamplingRow for each, and then their
// arrays.
class PackedOptions {
public:
    PackedOptions(std::span<const bp_sampling> rows, uint32_t width, uint32_t threads)
        : words(rows.size() * kRowWords), width_(width), threads_(threads) {
        for (size_t row = 0; row < rows.size(); ++row) {
            const SamplingRow packed = pack(rows[row]);
            std::memcpy(&words[row * kRowWords], &packed, sizeof packed);

            const auto cuts = static_cast<uint32_t>(std::popcount(packed.cuts));
            const bool is_listed = packed.group_maxima != 0;
            rounds = std::max(rounds, is_listed ? 1 : cuts);
            const bool weighs_top_p = !is_listed && (packed.cuts & kCutTopP) != 0;
            weighed_rounds =
                std::max(weighed_rounds, is_listed ? 0 : cuts - (weighs_top_p ? 1 : 0));
            weighed_layers = std::max(weighed_layers, weighs_top_p ? 2U : 1U);
        }
    }

    std::vector<uint32_t> words;
    uint32_t rounds = 0;         // of sample_collect and sample_cut
    uint32_t weighed_rounds = 0; // the first so many also need sample_weigh
    uint32_t weighed_layers = 1; // of its grid

private:
    static constexpr size_t kRowWords = sizeof(SamplingRow) / sizeof(uint32_t);

    // Returns the place of the first word. Without `from`, they are zeros.
    uint32_t append(const void *from, size_t count) {
        const size_t place = words.size();
        words.resize(place + count);
        if (from) {
            std::memcpy(&words[place], from, count * sizeof(uint32_t));
        }
        return static_cast<uint32_t>(place);
    }

    // The best token weighs 1, and all that lie further below it weigh less than this share.
    float gap_of(float share, float temperature) const {
        return std::min(temperature * std::log(static_cast<float>(width_) / share), kHugeScore);
    }

    SamplingRow pack(const bp_sampling &row) {
        SamplingRow packed{.top_k = row.top_k, .top_p = row.top_p, .draw = row.draw};
        if (row.temperature > 0 && row.top_k != 1) {
            const bool limits_count = row.top_k != 0 && row.top_k < width_;
            packed.cuts = (limits_count ? kCutTopK : 0) | (row.top_p < 1 ? kCutTopP : 0) | kCutDraw;
            packed.inverse_temperature = std::min(1 / row.temperature, kHugeScore);
            packed.widest_span =
                std::min(kWidestBinSpan * std::max(row.temperature, 1.0F), kHugeScore);
            packed.min_p_gap = std::min(-std::log(row.min_p), kHugeScore);
            packed.top_p_gap = gap_of(1 - row.top_p, 1);
            packed.draw_gap = gap_of(1 - row.draw, row.temperature);
            if (limits_count && row.top_k <= threads_ / 2) {
                packed.group_maxima = append(nullptr, threads_);
            }
        }
        if (row.mask) {
            packed.mask = append(row.mask, divide_up(width_, 32U));
        }
        if (row.adjustment_count > 0) {
            const std::span all(row.adjustments, row.adjustment_count);
            packed.adjustments = append(all.data(), all.size_bytes() / sizeof(uint32_t));
            packed.slice_starts = static_cast<uint32_t>(words.size());
            const uint32_t slice = kScoresEach * threads_;
            for (uint32_t begin = 0; begin < width_ + slice; begin += slice) {
                words.push_back(static_cast<uint32_t>(
                    std::ranges::lower_bound(all, begin, {}, &bp_adjustment::token) - all.begin()));
            }
        }
        return packed;
    }

    uint32_t width_;
    uint32_t threads_;
};

} // namespace

Sampler::Sampler(const Gpu &gpu, uint32_t width)
    : gpu_(gpu), width_(width), threads_(gpu.hardware().wide_workgroup()) {}

size_t Sampler::row_work_bytes(uint32_t width) {
    const size_t slices = divide_up(width, kScoresEach * kRowThreads);
    return round_up<size_t>(kSampleWorkBytes + slices * kSliceSummaryBytes, 16);
}

void Sampler::record(Flight &flight, std::span<const bp_sampling> rows, SampleArguments places) {
    const PackedOptions options(rows, width_, threads_);
    const size_t bytes = std::span(options.words).size_bytes();
    if (!options_ || options_->size() < bytes) {
        options_ = std::make_shared<Buffer>(gpu_, std::bit_ceil(std::max<size_t>(bytes, 64 << 10)),
                                            Buffer::Place::kDevice);
    }
    flight.keep(options_);
    flight.renew_uploads(bytes);
    std::memcpy(flight.uploads(), options.words.data(), bytes);
    flight.upload(0, *options_, 0, bytes);
    flight.transfer_barrier();

    const auto row_count = static_cast<uint32_t>(rows.size());
    const uint32_t slice = kScoresEach * threads_;
    const uint32_t slices = divide_up(width_, slice);
    places.options = options_->address();
    places.width = width_;
    places.work_words = static_cast<uint32_t>(row_work_bytes(width_) / sizeof(uint32_t));
    places.span = slice * std::clamp(slices * row_count / kEnoughSpans, 1U, 16U);
    const auto dispatch = [&](std::string_view shader, uint32_t workgroups, uint32_t layers = 1) {
        flight.dispatch({shader, {threads_}}, {workgroups, row_count, layers}, places);
    };

    dispatch("sample_scores", slices);
    flight.barrier();
    dispatch("sample_begin", 1);
    for (uint32_t round = 0; round < options.rounds; ++round) {
        flight.barrier();
        if (round < options.weighed_rounds) {
            dispatch("sample_weigh", divide_up(width_, places.span), options.weighed_layers);
            flight.barrier();
        }
        dispatch("sample_collect", divide_up(width_, places.span));
        flight.barrier();
        dispatch("sample_cut", 1);
    }
}

} // namespace backplane::vulkan
