// Top-k, top-p and the draw all ask at which token, in the order of rank, a running sum of weights
// passes a target. None needs a sort: a histogram of the weights tells which bin that token is in,
// and a quickselect finds it among the tokens of the bin.
//
// A small top-k needs no histogram either. The k-th best of the blocks' maxima is a floor that few
// more than k tokens reach, and every later cut works on the list of those.
#include "sampler.hpp"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>

namespace backplane::cpu {
namespace {

// The slices depend on the width alone, so that the results do not depend on the threads.
constexpr uint32_t kMaxScoreSlices = 16;
constexpr uint32_t kMinSliceBlocks = 128; // in fewer, the histogram costs more than filling it

// Beyond this, ranking the blocks' maxima takes longer than a histogram.
constexpr uint32_t kMaxListedTopK = 256;

// At a temperature of 1, a token that lies so far below the best weighs nothing. The bins span no
// more, so that one very low logit does not crowd all others into the first.
constexpr float kWidestSpan = 32;

bool ranks_before(const ScoredToken &a, const ScoredToken &b) {
    return a.score > b.score || (a.score == b.score && a.token < b.token);
}

double weight_of(std::span<const ScoredToken> tokens, const Weighting &weighting) {
    double total = 0;
    for (const ScoredToken &entry : tokens) {
        total += std::exp((entry.score - weighting.best) * weighting.inverse_temperature);
    }
    return total;
}

// Returns the first token at which the running sum exceeds the target, or else the last.
ScoredToken quickselect(std::span<ScoredToken> tokens, const Weighting &weighting, double target) {
    while (tokens.size() > 1) {
        const size_t half = tokens.size() / 2;
        std::nth_element(tokens.data(), &tokens[half], tokens.data() + tokens.size(),
                         [](const auto &a, const auto &b) { return ranks_before(a, b); });
        const double weight = weight_of(tokens.first(half), weighting);
        if (weight > target) {
            tokens = tokens.first(half);
        } else {
            tokens = tokens.subspan(half);
            target -= weight;
        }
    }
    return tokens.front();
}

// Takes the place of a Worker where one thread has a row to itself.
struct LoneWorker {
    template <class Body>
    void share(uint32_t count, Body body) const {
        for (uint32_t task = 0; task < count; ++task) {
            body(task);
        }
    }
};

} // namespace

// Samples one row at a time, with one thread or with all.
class alignas(64) RowSampler {
public:
    RowSampler(const SamplingKernels &kernels, uint32_t width)
        : kernels_(kernels), width_(width), block_count_(divide_up(width, kScoreBlock)),
          slice_count_(std::clamp(block_count_ / kMinSliceBlocks, 1U, kMaxScoreSlices)) {}

    // Takes its arrays from this scratch memory, and returns how many bytes they need.
    size_t carve(Carver carver) {
        scores_ = carver.take<float>(size_t{block_count_} * kScoreBlock);
        block_maxima_ = carver.take<float>(block_count_);
        histograms_ = carver.take<Histogram>(slice_count_);
        list_ = carver.take<ScoredToken>(width_);
        return carver.used();
    }

    // What steers the workers here is written only in stages of one task, each of which follows
    // another stage. So it never changes while a worker has yet to read it.
    template <class Team>
    void run(Team &team, const float *logits, const bp_sampling &sampling, float *out) {
        team.share(slice_count_, [&](uint32_t slice) { score(slice, logits, sampling); });
        team.share(1, [&](uint32_t) { begin(logits, sampling, out); });
        while (cut_ != Cut::kDone) {
            if (!is_listed_) {
                team.share(slice_count_, [&](uint32_t slice) {
                    kernels_.weigh(slice_of(slice), binning_, weighting(), histograms_[slice]);
                });
                team.share(1, [&](uint32_t) { find_bin(); });
            }
            team.share(slice_count_, [&](uint32_t slice) {
                const ScoreSlice part = slice_of(slice);
                counts_[slice] = kernels_.collect(part, binning_, bin_, list_ + part.begin);
            });
            team.share(1, [&](uint32_t) { cut_list(); });
        }
    }

private:
    // The cuts, in the order of the definition. The draw's last token is the choice.
    enum class Cut { kTopK, kTopP, kDraw, kDone };

    ScoreSlice slice_of(uint32_t slice) const {
        const auto start = [&](uint32_t index) {
            return std::min(block_count_ * index / slice_count_ * kScoreBlock, width_);
        };
        return {scores_, block_maxima_, start(slice), start(slice + 1)};
    }

    void score(uint32_t slice, const float *logits, bp_sampling sampling) {
        const ScoreSlice part = slice_of(slice);
        const std::span all(sampling.adjustments, sampling.adjustment_count);
        const auto place_of = [&](uint32_t token) {
            return std::ranges::lower_bound(all, token, {}, &bp_adjustment::token) - all.begin();
        };
        sampling.adjustments += place_of(part.begin);
        sampling.adjustment_count = place_of(part.end) - place_of(part.begin);
        summaries_[slice] = kernels_.score(logits, sampling, part);
    }

    void begin(const float *logits, const bp_sampling &sampling, float *out) {
        logits_ = logits;
        sampling_ = sampling;
        out_ = out;
        merge_summaries();
        out[2] = summary_.highest + std::log(summary_.total);
        out[3] = 0;

        best_ = find_best();
        if (summary_.has_nan || best_.score == -INFINITY) {
            choose(0);
            out[1] = NAN;
        } else if (sampling.temperature == 0 || sampling.top_k == 1 || best_.score == INFINITY) {
            choose(best_.token);
        } else {
            second_ = find_second();
            binning_ = {.last = {-FLT_MAX, width_}};
            is_listed_ =
                limits_count() && sampling.top_k <= std::min(kMaxListedTopK, block_count_ / 2);
            enter(Cut::kTopK);
        }
    }

    ScoredToken find_best() const {
        const float *best_block = std::max_element(block_maxima_, block_maxima_ + block_count_);
        const float *block = scores_ + (best_block - block_maxima_) * kScoreBlock;
        const float *best = std::max_element(block, block + kScoreBlock);
        return {*best, static_cast<uint32_t>(best - scores_)};
    }

    // The best token is hidden for a moment.
    ScoredToken find_second() {
        float &maximum = block_maxima_[best_.token / kScoreBlock];
        const float *block = scores_ + best_.token - best_.token % kScoreBlock;
        scores_[best_.token] = -INFINITY;
        maximum = *std::max_element(block, block + kScoreBlock);
        const ScoredToken second = find_best();
        maximum = scores_[best_.token] = best_.score;
        return second;
    }

    void merge_summaries() {
        const std::span slices(summaries_.data(), slice_count_);
        summary_ = {.lowest = INFINITY, .highest = -INFINITY};
        for (const LogitSummary &slice : slices) {
            summary_.lowest = std::min(summary_.lowest, slice.lowest);
            summary_.highest = std::max(summary_.highest, slice.highest);
            summary_.has_nan |= slice.has_nan;
        }
        for (const LogitSummary &slice : slices) {
            summary_.total += slice.total * std::exp(slice.highest - summary_.highest);
        }
    }

    void choose(uint32_t token) {
        out_[0] = static_cast<float>(token);
        out_[1] = logits_[token];
        cut_ = Cut::kDone;
    }

    bool limits_count() const { return sampling_.top_k != 0 && sampling_.top_k < width_; }

    // Goes on to this cut, or to the first after it that the row asks for.
    void enter(Cut cut) {
        cut = cut == Cut::kTopK && !limits_count() ? Cut::kTopP : cut;
        cut_ = cut == Cut::kTopP && sampling_.top_p >= 1 ? Cut::kDraw : cut;
        if (cut_ == Cut::kDraw) {
            const ScoredToken least{best_.score + std::log(sampling_.min_p), width_};
            binning_.last = std::min(binning_.last, least, ranks_before);
            out_[3] = ranks_before(binning_.last, second_) ? 0 : 1;
        }
        binning_.floor = std::max(binning_.last.score, floor_of_cut());

        // The bins follow the logits, since one biased token may lie far from all the others.
        binning_.top = std::min(summary_.highest, best_.score);
        const float span = std::min(binning_.top - std::max(summary_.lowest, binning_.floor),
                                    kWidestSpan * std::max(sampling_.temperature, 1.0F));
        binning_.scale = is_listed_ || span < FLT_MIN * kScoreBins ? 0 : kScoreBins / span;
        bin_ = 0;
    }

    // Returns a score below which the cut cannot fall.
    float floor_of_cut() const {
        if (cut_ == Cut::kTopK) {
            if (!is_listed_) {
                return -FLT_MAX;
            }
            std::array<float, kMaxListedTopK> maxima;
            return *(std::partial_sort_copy(block_maxima_, block_maxima_ + block_count_,
                                            maxima.data(), maxima.data() + sampling_.top_k,
                                            std::greater()) -
                     1);
        }
        // The best token weighs 1, and all below this score weigh less than the share to be cut.
        const bool draws = cut_ == Cut::kDraw;
        const float share = 1 - (draws ? sampling_.draw : sampling_.top_p);
        return best_.score +
               (draws ? sampling_.temperature : 1) * std::log(share / static_cast<float>(width_));
    }

    Weighting weighting() const {
        const float inverse = std::min(1 / sampling_.temperature, FLT_MAX);
        return {best_.score, cut_ == Cut::kTopK ? 0 : cut_ == Cut::kTopP ? 1 : inverse};
    }

    // Returns what the running sum must exceed.
    double target(double total) const {
        return cut_ == Cut::kTopK   ? sampling_.top_k - 0.5
               : cut_ == Cut::kTopP ? std::nextafter(sampling_.top_p * total, 0.0)
                                    : sampling_.draw * total;
    }

    // Takes the last bin that holds anything, if the sum never passes the target.
    void find_bin() {
        auto &weights = histograms_[0].weights;
        for (uint32_t slice = 1; slice < slice_count_; ++slice) {
            std::ranges::transform(weights, histograms_[slice].weights, weights, std::plus());
        }
        double left = target(std::reduce(std::begin(weights), std::end(weights)));
        for (uint32_t bin = 0; bin < kScoreBins && left >= 0; left -= weights[bin++]) {
            if (weights[bin] > 0) {
                bin_ = bin;
                target_in_bin_ = left;
            }
        }
    }

    void cut_list() {
        ScoredToken *end = list_ + counts_[0];
        for (uint32_t slice = 1; slice < slice_count_; ++slice) {
            std::memmove(end, list_ + slice_of(slice).begin, counts_[slice] * sizeof *end);
            end += counts_[slice];
        }
        do {
            end = std::remove_if(list_, end, [&](const ScoredToken &entry) {
                return ranks_before(binning_.last, entry);
            });
            const std::span tokens(list_, end);
            const double limit =
                is_listed_ ? target(weight_of(tokens, weighting())) : target_in_bin_;

            // The list is empty only where differences of scores overflow.
            binning_.last = tokens.empty() ? best_ : quickselect(tokens, weighting(), limit);
            if (cut_ == Cut::kDraw) {
                choose(binning_.last.token);
            } else {
                enter(cut_ == Cut::kTopK ? Cut::kTopP : Cut::kDraw);
            }
        } while (is_listed_ && cut_ != Cut::kDone);
    }

    const SamplingKernels &kernels_;
    uint32_t width_;
    uint32_t block_count_;
    uint32_t slice_count_;

    float *scores_ = nullptr;
    float *block_maxima_ = nullptr;
    Histogram *histograms_ = nullptr; // by slice, like the next two
    std::array<LogitSummary, kMaxScoreSlices> summaries_{};
    std::array<uint32_t, kMaxScoreSlices> counts_{};
    ScoredToken *list_ = nullptr; // each slice lists its tokens from its own first place on

    // These describe the row that is being sampled.
    const float *logits_ = nullptr;
    bp_sampling sampling_{};
    float *out_ = nullptr;
    LogitSummary summary_{};
    ScoredToken best_{};
    ScoredToken second_{};
    bool is_listed_ = false; // one list holds every token that top-k can keep

    // These describe the cut that is being made.
    Cut cut_ = Cut::kDone;
    Binning binning_{};
    uint32_t bin_ = 0;
    double target_in_bin_ = 0;
};

Sampler::Sampler(Session &session, uint32_t width)
    : session_(session), samplers_(session.pool.size(), RowSampler(session.sampling, width)) {
    session.reserve_worker_scratch(samplers_.front().carve({}));
}

Sampler::~Sampler() = default;

void Sampler::run(const Matrix &logits, std::span<const bp_sampling> rows, const Matrix &results) {
    for (size_t worker = 0; worker < samplers_.size(); ++worker) {
        samplers_[worker].carve(Carver(session_.worker_scratch[worker]));
    }

    // Where most threads would have no row, they all work on each.
    const bool shares_rows = 2 * rows.size() <= samplers_.size();
    session_.pool.run([&](Worker &worker) {
        if (shares_rows) {
            for (size_t row = 0; row < rows.size(); ++row) {
                samplers_.front().run(worker, logits.row(row), rows[row], results.row(row));
            }
        } else {
            worker.share(logits.rows, [&](uint32_t row) {
                LoneWorker alone;
                samplers_[worker.index()].run(alone, logits.row(row), rows[row], results.row(row));
            });
        }
    });
}

} // namespace backplane::cpu
