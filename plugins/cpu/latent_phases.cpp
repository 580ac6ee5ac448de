// The operations with a latent cache: latent attention, and the indexer of sparse attention.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <span>

#include "phase.hpp"

namespace backplane::cpu {
namespace {

// The queries and results of a block, and a tile of the cache, stay in an L2 cache of 512 KiB.
constexpr uint32_t kLatentQueries = 64;

// Returns where the piece of a context that starts at `begin` ends. Pieces grow with their
// position, which bounds their number, and depend on nothing else, so neither do the results.
uint32_t piece_end(uint32_t begin) {
    return begin + std::max(kTileKeys, std::bit_floor(begin) / 16);
}

// A query is one head of one token, and a task is a block of a sequence's queries. Where the
// sequence has few tokens in the step, its context is cut into pieces, which a last stage merges.
class LatentAttentionPhase : public Phase {
public:
    LatentAttentionPhase(const Assembly &assembly, const bp_node &node)
        : session_(assembly.session), node_(node), cache_(*assembly.caches[node.cache]),
          latent_size_(assembly.width(node.inputs[1])),
          rotated_size_(assembly.width(node.inputs[3])),
          head_count_(assembly.width(node.output) / latent_size_) {
        session_.reserve_worker_scratch(
            lane_scratch_bytes(kLatentQueries, cache_.info().head_size));
    }

    void prepare(const Frame &frame) override {
        pieces_.clear();
        merges_.clear();
        partial_count_ = 0;
        for (const auto [first, count] : token_ranges(frame.step)) {
            const uint32_t queries = count * head_count_;
            for (uint32_t done = 0; done < queries; done += kLatentQueries) {
                add_block(frame.step, first * head_count_ + done,
                          std::min(kLatentQueries, queries - done), count <= kInvariantTokens);
            }
        }
        Carver shared;
        carve_partials(shared);
        session_.phase_scratch.reserve(shared.used());
    }

    void run(const Frame &frame, Worker &worker) override {
        Carver shared(session_.phase_scratch);
        const Partials partials = carve_partials(shared);
        worker.share(frame.step.token_count, [&](uint32_t token) { store(frame, token); });
        worker.share(pieces_.size(),
                     [&](uint32_t task) { attend(frame, pieces_[task], partials, worker); });
        if (!merges_.empty()) {
            worker.share(merges_.size(),
                         [&](uint32_t task) { merge(frame, merges_[task], partials); });
        }
    }

private:
    struct Piece {
        uint32_t first_query; // in the step
        uint32_t count;
        uint32_t begin;
        uint32_t end;
        std::optional<size_t> first_partial; // none if it has the whole context
    };

    // The partial results of one query lie `stride` apart.
    struct Merge {
        uint32_t query;
        size_t first_partial;
        uint32_t stride;
        uint32_t count;
    };

    struct Partials {
        float *rows;
        SoftmaxWeight *weights;
    };

    Partials carve_partials(Carver &carver) const {
        return {carver.take<float>(partial_count_ * latent_size_),
                carver.take<SoftmaxWeight>(partial_count_)};
    }

    void add_block(const bp_step &step, uint32_t first, uint32_t count, bool cut) {
        const uint32_t end = step.positions[(first + count - 1) / head_count_] + 1;
        if (!cut || end <= piece_end(0)) {
            pieces_.push_back({first, count, 0, end, std::nullopt});
            return;
        }
        const size_t first_partial = partial_count_;
        uint32_t piece_count = 0;
        for (uint32_t begin = 0; begin < end; begin = piece_end(begin), ++piece_count) {
            pieces_.push_back(
                {first, count, begin, std::min(piece_end(begin), end), partial_count_});
            partial_count_ += count;
        }
        for (uint32_t i = 0; i < count; ++i) {
            merges_.push_back({first + i, first_partial + i, count, piece_count});
        }
    }

    void store(const Frame &frame, uint32_t token) const {
        const LatentRows rows = cache_.rows(frame.step, frame.step.sequences[token]);
        const uint32_t position = frame.step.positions[token];
        session_.kernels.store_latent(rows, position, 0, frame.values[node_.inputs[1]].row(token),
                                      latent_size_);
        session_.kernels.store_latent(rows, position, latent_size_,
                                      frame.values[node_.inputs[3]].row(token), rotated_size_);
    }

    void attend(const Frame &frame, const Piece &piece, const Partials &partials,
                const Worker &worker) const {
        const size_t query = piece.first_query;
        const size_t token = query / head_count_;
        const std::optional<size_t> partial = piece.first_partial;
        session_.kernels.attend_latent(
            {.cache = cache_.rows(frame.step, frame.step.sequences[token]),
             .latent_size = latent_size_,
             .queries = frame.values[node_.inputs[0]].data + query * latent_size_,
             .rotated_queries = frame.values[node_.inputs[2]].data + query * rotated_size_,
             .count = piece.count,
             .head_count = head_count_,
             .first_head = piece.first_query % head_count_,
             .first_position = frame.step.positions[token],
             .begin = piece.begin,
             .end = piece.end,
             .scale = node_.parameters.attention.scale,
             .out = partial ? partials.rows + *partial * latent_size_
                            : frame.values[node_.output].data + query * latent_size_,
             .weights = partial ? partials.weights + *partial : nullptr,
             .scratch = session_.worker_scratch[worker.index()].data<float>()});
    }

    void merge(const Frame &frame, const Merge &task, const Partials &partials) const {
        const auto partial = [&](size_t piece) { return task.first_partial + piece * task.stride; };
        float highest = kBelowAnyScore;
        for (uint32_t piece = 0; piece < task.count; ++piece) {
            highest = std::max(highest, partials.weights[partial(piece)].highest);
        }
        const auto weight_of = [&](uint32_t piece) {
            const SoftmaxWeight own = partials.weights[partial(piece)];
            return own.total * std::exp(own.highest - highest);
        };
        float total = 0;
        for (uint32_t piece = 0; piece < task.count; ++piece) {
            total += weight_of(piece);
        }
        float *out = frame.values[node_.output].data + size_t{task.query} * latent_size_;
        std::fill_n(out, latent_size_, 0.0f);
        for (uint32_t piece = 0; piece < task.count; ++piece) {
            session_.kernels.add_scaled(partials.rows + partial(piece) * latent_size_,
                                        weight_of(piece) / total, out, latent_size_);
        }
    }

    Session &session_;
    bp_node node_;
    Cache &cache_;
    uint32_t latent_size_;
    uint32_t rotated_size_;
    uint32_t head_count_;

    // For the current step.
    std::vector<Piece> pieces_;
    std::vector<Merge> merges_;
    size_t partial_count_ = 0;
};

// The cache keeps only the key of each block. A step's tokens go in waves, which bounds the memory
// of their scores: the workers score ranges of blocks, and then each chooses for some tokens.
class IndexerPhase : public Phase {
public:
    IndexerPhase(const Assembly &assembly, const bp_node &node)
        : session_(assembly.session), node_(node), cache_(*assembly.caches[node.cache]),
          block_size_(node.parameters.blocks.size), chosen_(node.parameters.blocks.count),
          head_count_(assembly.width(node.inputs[0]) / cache_.info().head_size),
          group_tokens_(std::max(1U, kLatentQueries / head_count_)) {
        session_.reserve_worker_scratch(
            lane_scratch_bytes(group_tokens_ * head_count_, cache_.info().head_size));
    }

    void prepare(const Frame &frame) override {
        const bp_step &step = frame.step;
        stride_ = 1;
        groups_.clear();
        for (const auto [first, count] : token_ranges(step)) {
            for (uint32_t done = 0; done < count; done += group_tokens_) {
                groups_.push_back({first + done, std::min(group_tokens_, count - done)});
            }
            stride_ = std::max(stride_, complete_blocks(step, first + count - 1));
        }
        wave_groups_ = std::clamp<size_t>(kWaveScores / stride_ / group_tokens_, 1, groups_.size());
        session_.phase_scratch.reserve(sizeof(float) * wave_groups_ * group_tokens_ * stride_);
        session_.reserve_worker_scratch(sizeof(float) * std::bit_ceil(stride_));
    }

    void run(const Frame &frame, Worker &worker) override {
        worker.share(frame.step.token_count, [&](uint32_t token) { store(frame, token); });
        float *own = session_.worker_scratch[worker.index()].data<float>();
        const uint32_t ranges = divide_up(stride_, kRangeBlocks);
        for (size_t first = 0; first < groups_.size(); first += wave_groups_) {
            const std::span wave(&groups_[first], std::min(wave_groups_, groups_.size() - first));
            const auto scores_of = [&](size_t token) {
                return session_.phase_scratch.data<float>() + (token - wave[0].first) * stride_;
            };
            if (stride_ > chosen_) {
                worker.share(wave.size() * ranges, [&](uint32_t task) {
                    const TokenRange group = wave[task / ranges];
                    score(frame, group, task % ranges * kRangeBlocks, scores_of(group.first), own);
                });
            }
            worker.share(wave.back().first + wave.back().count - wave[0].first, [&](uint32_t task) {
                const uint32_t token = wave[0].first + task;
                choose({scores_of(token), complete_blocks(frame.step, token)}, own,
                       frame.values[node_.output].row(token));
            });
        }
    }

private:
    static constexpr uint32_t kRangeBlocks = 8 * kTileKeys;
    static constexpr uint32_t kWaveScores = 1 << 21;

    uint32_t complete_blocks(const bp_step &step, uint32_t token) const {
        return (step.positions[token] + 1) / block_size_;
    }

    LatentRows keys_of(const bp_step &step, uint32_t token) const {
        return cache_.rows(step, step.sequences[token], BP_PAGE_TOKENS / block_size_);
    }

    void store(const Frame &frame, uint32_t token) const {
        if (const uint32_t position = frame.step.positions[token];
            position % block_size_ == block_size_ - 1) {
            session_.kernels.store_latent(keys_of(frame.step, token), position / block_size_, 0,
                                          frame.values[node_.inputs[1]].row(token),
                                          cache_.info().head_size);
        }
    }

    void score(const Frame &frame, TokenRange group, uint32_t begin, float *scores,
               float *scratch) const {
        const uint32_t blocks = complete_blocks(frame.step, group.first + group.count - 1);
        if (blocks > chosen_ && begin < blocks) {
            session_.kernels.score_blocks(
                {.cache = keys_of(frame.step, group.first),
                 .queries = frame.values[node_.inputs[0]].row(group.first),
                 .tokens = group.count,
                 .head_count = head_count_,
                 .begin = begin,
                 .end = std::min(begin + kRangeBlocks, blocks),
                 .scores = scores,
                 .score_stride = stride_,
                 .scratch = scratch});
        }
    }

    // No score is negative, so their bits have the same order, in which even a NaN has its place.
    void choose(std::span<const float> scores, float *scratch, float *out) const {
        if (scores.size() <= chosen_) {
            for (uint32_t i = 0; i < chosen_; ++i) {
                out[i] = i < scores.size() ? static_cast<float>(i) : -1;
            }
            return;
        }
        const auto bits = [](float score) { return std::bit_cast<uint32_t>(score); };
        const std::span ranked(scratch, scores.size());
        std::ranges::copy(scores, scratch);
        std::ranges::nth_element(ranked, ranked.begin() + (chosen_ - 1), std::greater(), bits);
        const uint32_t least = bits(ranked[chosen_ - 1]);
        auto ties = std::ranges::count(ranked.first(chosen_), least, bits);
        for (size_t block = 0; block < scores.size(); ++block) {
            if (bits(scores[block]) > least || (bits(scores[block]) == least && ties-- > 0)) {
                *out++ = static_cast<float>(block);
            }
        }
    }

    Session &session_;
    bp_node node_;
    Cache &cache_;
    uint32_t block_size_;
    uint32_t chosen_;
    uint32_t head_count_;
    uint32_t group_tokens_;

    // For the current step.
    std::vector<TokenRange> groups_;
    size_t wave_groups_ = 0;
    uint32_t stride_ = 0; // the most blocks that any token scores
};

} // namespace

std::unique_ptr<Phase> make_latent_phase(Assembly &assembly, const bp_node &node) {
    if (node.op == BP_OP_CHOOSE_BLOCKS) {
        return std::make_unique<IndexerPhase>(assembly, node);
    }
    return std::make_unique<LatentAttentionPhase>(assembly, node);
}

} // namespace backplane::cpu
