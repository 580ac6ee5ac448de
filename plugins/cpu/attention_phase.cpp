// RoPE, the write to the cache, and attention. A task is a block of tokens of one sequence, with
// all the query heads that share one cached head.
//
// A sequence with few tokens in the step would give too few tasks, so its context is cut into
// pieces, and the worker that finishes the last of them merges their softmaxes.
//
// With chosen blocks, a token that has more blocks than it may choose is a block of its own, over
// the shorter context of ChosenBlocks. All others see every position, as in plain attention.
#include <algorithm>
#include <cmath>
#include <span>

#include "phase.hpp"

namespace backplane::cpu {
namespace {

// Enough to repay widening a page to f32, while scores and sums stay in the L1 cache.
constexpr uint32_t kBlockQueries = 48;

// Fixed, so that results do not depend on the number of threads.
constexpr uint32_t kPiecePositions = 4 * BP_PAGE_TOKENS;

class AttentionPhase : public Phase {
public:
    AttentionPhase(Assembly &assembly, const plugin::FusedAttention &fused)
        : session_(assembly.session), node_(fused.attention), cache_(*assembly.caches[node_.cache]),
          sinks_(assembly.vector(node_.weights[0])), head_count_(cache_.info().head_count),
          head_size_(cache_.info().head_size),
          group_size_(bp_graph_value(&assembly.graph, node_.output)->width / head_size_ /
                      head_count_),
          block_tokens_(std::max(1U, kBlockQueries / group_size_)),
          looks_ahead_((node_.flags & BP_ATTENTION_AHEAD) != 0),
          chosen_count_(node_.flags & BP_ATTENTION_BY_BLOCKS ? assembly.width(node_.inputs[3])
                                                             : 0) {
        if (fused.query_rope) {
            query_rope_.emplace(assembly, *fused.query_rope);
        }
        if (fused.key_rope) {
            key_rope_.emplace(assembly, *fused.key_rope);
        }
        Carver own;
        carve_workspace(own);
        session_.reserve_worker_scratch(own.used());
    }

    void prepare(const Frame &frame) override {
        const bp_step &step = frame.step;
        pieces_.clear();
        partial_floats_ = 0;
        for (const auto [first, count] : token_ranges(step)) {
            const bool cut = count <= std::max(block_tokens_, kInvariantTokens);
            const uint32_t position = step.positions[first];
            uint32_t dense = count;
            while (dense > 0 && is_sparse(position + dense - 1)) {
                --dense;
            }
            for (uint32_t done = 0; done < dense; done += block_tokens_) {
                const uint32_t tokens = std::min(block_tokens_, dense - done);
                add_block({first + done, tokens}, position + done,
                          position + (looks_ahead_ ? count : done + tokens), cut);
            }
            for (uint32_t done = dense; done < count; ++done) {
                const uint32_t length = sparse_length(position + done);
                add_block({first + done, 1}, length - 1, length, cut);
            }
        }
        pieces_done_.assign(pieces_.size() * head_count_, 0);
        session_.phase_scratch.reserve(sizeof(float) * partial_floats_ * head_count_);
    }

    void run(const Frame &frame, Worker &worker) override {
        Carver own(session_.worker_scratch[worker.index()]);
        const Workspace workspace = carve_workspace(own);
        const auto piece_count = static_cast<uint32_t>(pieces_.size());

        // In plain decoding only the piece that holds a token's position reads it, and can store
        // it. Otherwise all keys must be there first.
        const bool writes = node_.inputs[1] != BP_NONE;
        const bool decoding =
            frame.step.token_count == frame.step.sequence_count && chosen_count_ == 0;
        if (writes && !decoding) {
            worker.share(head_count_ * piece_count, [&](uint32_t task) {
                store(frame, pieces_[task % piece_count], task / piece_count, workspace);
            });
        }
        worker.share(head_count_ * piece_count, [&](uint32_t task) {
            const Piece &piece = pieces_[task % piece_count];
            if (writes && decoding) {
                store(frame, piece, task / piece_count, workspace);
            }
            attend(frame, piece, task / piece_count, workspace);
        });
    }

private:
    // A range of positions for a block of tokens.
    struct Piece {
        uint32_t first_token;
        uint32_t tokens;
        uint32_t begin;
        uint32_t end;
        uint32_t first_sibling; // the block's pieces, this one among them
        uint32_t sibling_count;
        size_t partial_offset;
    };

    // AttentionBlock's results.
    struct Partial {
        float *weighted;
        float *highest;
        float *total;
    };

    struct Workspace {
        float *queries;
        float *key;
        float *partial;
        float *scratch;
        bp_f16 *page;
    };

    bool is_sparse(uint32_t position) const {
        return chosen_count_ != 0 &&
               (position + 1) / node_.parameters.attention.block_size > chosen_count_;
    }

    uint32_t sparse_length(uint32_t position) const {
        const uint32_t size = node_.parameters.attention.block_size;
        return chosen_count_ * size + (position + 1) % size;
    }

    size_t partial_floats(uint32_t tokens) const {
        return round_up<size_t>(size_t{tokens} * group_size_ * (cache_.padded_size() + 2), 16);
    }

    Workspace carve_workspace(Carver &carver) const {
        const size_t queries = size_t{block_tokens_} * group_size_;
        return {carver.take<float>(queries * head_size_), carver.take<float>(head_size_),
                carver.take<float>(partial_floats(block_tokens_)),
                carver.take<float>((queries + cache_.padded_size()) * BP_PAGE_TOKENS),
                carver.take<bp_f16>(chosen_count_ != 0 ? Cache::head_elements(cache_.info()) : 0)};
    }

    // The first token has `position`, and none sees as far as `end`.
    void add_block(TokenRange block, uint32_t position, uint32_t end, bool cut) {
        const auto [first_token, tokens] = block;
        const uint32_t window = node_.parameters.attention.window;
        const uint32_t oldest = window != 0 && position >= window ? position + 1 - window : 0;
        const uint32_t begin = oldest - oldest % BP_PAGE_TOKENS;
        const uint32_t length = cut ? kPiecePositions : end - begin;
        const uint32_t count = divide_up(end - begin, length);
        const auto first = static_cast<uint32_t>(pieces_.size());
        for (uint32_t at = begin; at < end; at += length) {
            pieces_.push_back({first_token, tokens, at, std::min(at + length, end), first, count,
                               partial_floats_});
            partial_floats_ += count > 1 ? partial_floats(tokens) : 0;
        }
    }

    Partial partial_of(const Piece &piece, uint32_t head, const Workspace &workspace) const {
        float *floats = piece.sibling_count == 1
                            ? workspace.partial
                            : session_.phase_scratch.data<float>() + head * partial_floats_ +
                                  piece.partial_offset;
        const size_t queries = size_t{piece.tokens} * group_size_;
        float *highest = floats + queries * cache_.padded_size();
        return {floats, highest, highest + queries};
    }

    // Stores those of the piece's tokens whose positions lie in it. A token with chosen blocks is
    // stored by its first piece.
    void store(const Frame &frame, const Piece &piece, uint32_t head,
               const Workspace &workspace) const {
        const bp_step &step = frame.step;
        const CachedHead cached = cache_.head(step, step.sequences[piece.first_token], head);
        const size_t column = size_t{head} * head_size_;
        for (uint32_t token = piece.first_token; token < piece.first_token + piece.tokens;
             ++token) {
            const uint32_t position = step.positions[token];
            if (is_sparse(position) ? piece.begin != 0
                                    : position < piece.begin || position >= piece.end) {
                continue;
            }
            const float *key = frame.values[node_.inputs[1]].row(token) + column;
            if (key_rope_) {
                key_rope_->apply(token, 1, key, workspace.key);
                key = workspace.key;
            }
            session_.kernels.store_key_value(cached, position, key,
                                             frame.values[node_.inputs[2]].row(token) + column);
        }
    }

    // Calls body(index in the block, token, query head) for each query of a piece.
    template <class Body>
    void for_queries(const Piece &piece, uint32_t head, Body body) const {
        size_t query = 0;
        for (uint32_t token = piece.first_token; token < piece.first_token + piece.tokens;
             ++token) {
            for (size_t member = 0; member < group_size_; ++member) {
                body(query++, token, size_t{head} * group_size_ + member);
            }
        }
    }

    void attend(const Frame &frame, const Piece &piece, uint32_t head, const Workspace &workspace) {
        const float scale = node_.parameters.attention.scale;
        for_queries(piece, head, [&](size_t query, uint32_t token, size_t query_head) {
            const float *in = frame.values[node_.inputs[0]].row(token) + query_head * head_size_;
            float *out = workspace.queries + query * head_size_;
            if (query_rope_) {
                query_rope_->apply(token, scale, in, out);
            } else {
                std::transform(in, in + head_size_, out, [=](float x) { return scale * x; });
            }
        });

        uint32_t position = frame.step.positions[piece.first_token];
        uint32_t end = piece.end;
        const float *ahead = nullptr;
        ChosenBlocks chosen{};
        if (looks_ahead_) {
            ahead = frame.values[node_.inputs[3]].row(piece.first_token);
            end = std::min(end, position + piece.tokens +
                                    static_cast<uint32_t>(ahead[piece.tokens - 1]));
        } else if (is_sparse(position)) {
            const uint32_t size = node_.parameters.attention.block_size;
            chosen = {frame.values[node_.inputs[3]].row(piece.first_token), chosen_count_, size,
                      (position + 1) / size, workspace.page};
            position = sparse_length(position) - 1;
        }

        const Partial partial = partial_of(piece, head, workspace);
        session_.kernels.attend(
            {.head = cache_.head(frame.step, frame.step.sequences[piece.first_token], head),
             .queries = workspace.queries,
             .tokens = piece.tokens,
             .heads_per_token = group_size_,
             .first_position = position,
             .begin = piece.begin,
             .end = end,
             .window = node_.parameters.attention.window,
             .soft_cap = node_.parameters.attention.soft_cap,
             .ahead = ahead,
             .chosen = chosen,
             .highest = partial.highest,
             .total = partial.total,
             .weighted = partial.weighted,
             .scratch = workspace.scratch});

        const std::atomic_ref done(pieces_done_[head * pieces_.size() + piece.first_sibling]);
        if (piece.sibling_count == 1 ||
            done.fetch_add(1, std::memory_order_acq_rel) + 1 == piece.sibling_count) {
            merge(frame, {&pieces_[piece.first_sibling], piece.sibling_count}, head, workspace);
        }
    }

    void merge(const Frame &frame, std::span<const Piece> siblings, uint32_t head,
               const Workspace &workspace) const {
        for_queries(siblings[0], head, [&](size_t query, uint32_t token, size_t query_head) {
            const float sink = sinks_ ? sinks_[query_head] : -INFINITY;
            float highest = sink;
            for (const Piece &piece : siblings) {
                highest = std::max(highest, partial_of(piece, head, workspace).highest[query]);
            }
            float total = sinks_ ? std::exp(sink - highest) : 0;
            for (const Piece &piece : siblings) {
                const Partial partial = partial_of(piece, head, workspace);
                total += std::exp(partial.highest[query] - highest) * partial.total[query];
            }

            float *out = frame.values[node_.output].row(token) + query_head * head_size_;
            std::fill_n(out, head_size_, 0.0f);
            for (const Piece &piece : siblings) {
                const Partial partial = partial_of(piece, head, workspace);
                const float share = std::exp(partial.highest[query] - highest) / total;
                const float *weighted = partial.weighted + query * cache_.padded_size();
                for (size_t i = 0; i < head_size_; ++i) {
                    out[i] += share * weighted[i];
                }
            }
        });
    }

    Session &session_;
    bp_node node_;
    Cache &cache_;
    const float *sinks_;
    uint32_t head_count_;
    uint32_t head_size_;
    uint32_t group_size_; // query heads for each cached head
    uint32_t block_tokens_;
    bool looks_ahead_;
    uint32_t chosen_count_; // of the blocks that a token attends to; 0 without chosen blocks
    std::optional<Rope> query_rope_;
    std::optional<Rope> key_rope_;

    // For the current step.
    std::vector<Piece> pieces_;         // the same for every head
    std::vector<uint32_t> pieces_done_; // [head][piece], counted at each block's first
    size_t partial_floats_ = 0;         // for one head
};

} // namespace

void add_phase(Assembly &assembly, const plugin::FusedAttention &fused) {
    auto phase = std::make_unique<AttentionPhase>(assembly, fused);
    assembly.phases.push_back(std::move(phase));
}

} // namespace backplane::cpu
