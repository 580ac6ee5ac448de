// Attention with a query in each lane, for keys and values that lie in rows.
//
// Only the queries and the results are transposed. Keys and values are broadcast from their rows,
// so heads of any size need no padding, and the softmax never sums across lanes. A query's result
// does not depend on the queries beside it.
#include <cmath>

#include "float_gemm.hpp"
#include "functions.hpp"
#include "variant.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// So many queries are as wide as the widest tile of add_gemm.
constexpr uint32_t kPanelQueries = kRegisters / 8 * kLanes;
static_assert(kPanelQueries <= kMaxPanelQueries);

// Some queries of a block. Their matrices are [element][width].
struct Panel {
    uint32_t first;
    uint32_t count;
    uint32_t width; // `count`, in whole vectors
};

template <class Body>
BP_INLINE inline void for_panels(uint32_t queries, Body body) {
    for (uint32_t first = 0; first < queries; first += kPanelQueries) {
        const uint32_t count = std::min(kPanelQueries, queries - first);
        body(Panel{first, count, (count + kLanes - 1) / kLanes * kLanes});
    }
}

// Writes the panel's rows as columns, times `scale`. Its spare lanes become zero.
void turn_rows(Panel panel, StridedRows rows, uint32_t size, float scale, float *out) {
    for (uint32_t lane = 0; lane < panel.width; lane += kLanes) {
        for_lanes(size, [&](Lanes elements) BP_INLINE {
            Floats square[kLanes];
            unrolled<kLanes>([&](auto i) BP_INLINE {
                square[i] = lane + i < panel.count
                                ? elements.read(rows.data + (panel.first + lane + i) * rows.stride)
                                : Floats{};
            });
            transpose(square);
            for (size_t i = 0; i < elements.count; ++i) {
                store(out + (elements.first + i) * panel.width + lane, square[i] * splat(scale));
            }
        });
    }
}

// A tile of up to kTileKeys keys, as f32.
struct KeyTile {
    const float *keys;
    const float *values;
    size_t stride;
    uint32_t first; // the position of its first key
    uint32_t count;
};

void multiply_keys(const float *keys, size_t stride, uint32_t count, const float *queries,
                   uint32_t size, Panel panel, float *scores) {
    add_gemm(Gemm<float>{.left = keys,
                         .left_stride = stride,
                         .right = queries,
                         .out = scores,
                         .rows = count,
                         .depth = size,
                         .width = panel.width,
                         .prefetch_distance = 0,
                         .starts_at_zero = true});
}

// The running softmax of a block of queries.
class QueryLanes {
public:
    QueryLanes(uint32_t count, uint32_t key_size, uint32_t value_size, float *scratch)
        : count_(count), key_size_(key_size), value_size_(value_size), scores_(scratch),
          queries_(scores_ + size_t{kTileKeys} * kMaxPanelQueries),
          weighted_(queries_ + size_t{padded()} * key_size) {
        std::memset(weighted_, 0, sizeof(float) * padded() * value_size);
        for (uint32_t query = 0; query < padded(); ++query) {
            highest_[query] = kBelowAnyScore;
            total_[query] = first_seen_[query] = last_seen_[query] = 0;
        }
    }

    // Returns the scratch memory that it leaves free, for the caller's tile.
    float *spare() const { return weighted_ + size_t{padded()} * value_size_; }

    // Sets `size` elements of each query, from `offset` on.
    void set_queries(StridedRows rows, uint32_t offset, uint32_t size, float scale) {
        for_panels(count_, [&](Panel panel) {
            turn_rows(panel, rows, size, scale, queries_of(panel) + size_t{offset} * panel.width);
        });
    }

    // Neither position may fall from one query to the next.
    void set_visible(uint32_t query, uint32_t first, uint32_t last) {
        first_seen_[query] = static_cast<float>(first);
        last_seen_[query] = static_cast<float>(last);
    }

    void add(const KeyTile &tile) {
        for_panels(count_, [&](Panel panel) {
            const uint32_t last = panel.first + panel.count - 1;
            const auto begin =
                std::max(tile.first, static_cast<uint32_t>(first_seen_[panel.first]));
            const auto end =
                std::min(tile.first + tile.count, static_cast<uint32_t>(last_seen_[last]) + 1);
            if (begin >= end) {
                return;
            }
            const size_t skipped = (begin - tile.first) * tile.stride;
            multiply_keys(tile.keys + skipped, tile.stride, end - begin, queries_of(panel),
                          key_size_, panel, scores_);
            if (first_seen_[last] > static_cast<float>(begin) ||
                last_seen_[panel.first] < static_cast<float>(end - 1)) {
                hide_unseen(panel, begin, end);
            }
            weigh(panel, end - begin);
            add_gemm(Gemm<float>{.left = tile.values + skipped,
                                 .left_stride = 1,
                                 .right = scores_,
                                 .out = weighted_of(panel),
                                 .rows = value_size_,
                                 .depth = end - begin,
                                 .width = panel.width,
                                 .prefetch_distance = 0,
                                 .left_step = tile.stride});
        });
    }

    // Writes a row for each query. A query that has seen nothing gets zeros.
    void write_results(float *out, size_t stride) const {
        for_panels(count_, [&](Panel panel) {
            for (uint32_t lane = 0; lane < panel.width; lane += kLanes) {
                const size_t first = panel.first + lane;
                const Floats inverse = splat(1.0f) / maximum(splat(1.0f), load(total_ + first));
                const float *weighted = weighted_of(panel) + lane;
                for_lanes(value_size_, [&](Lanes elements) BP_INLINE {
                    Floats square[kLanes];
                    unrolled<kLanes>([&](auto i) BP_INLINE {
                        const size_t element = elements.first + i;
                        square[i] = i < elements.count
                                        ? load(weighted + element * panel.width) * inverse
                                        : Floats{};
                    });
                    transpose(square);
                    for (size_t i = 0; i < std::min(kLanes, panel.count - lane); ++i) {
                        elements.write(out + (first + i) * stride, square[i]);
                    }
                });
            }
        });
    }

    void write_weights(SoftmaxWeight *out) const {
        for (uint32_t query = 0; query < count_; ++query) {
            out[query] = {highest_[query], total_[query]};
        }
    }

private:
    uint32_t padded() const { return (count_ + kLanes - 1) / kLanes * kLanes; }
    float *queries_of(Panel panel) const { return queries_ + size_t{panel.first} * key_size_; }
    float *weighted_of(Panel panel) const { return weighted_ + size_t{panel.first} * value_size_; }

    void hide_unseen(Panel panel, uint32_t begin, uint32_t end) {
        for (uint32_t lane = 0; lane < panel.width; lane += kLanes) {
            const Floats first = load(first_seen_ + panel.first + lane);
            const Floats last = load(last_seen_ + panel.first + lane);
            float *scores = scores_ + lane;
            for (uint32_t key = begin; key < end; ++key, scores += panel.width) {
                const Floats at = splat(static_cast<float>(key));
                store(scores, ((at < first) | (at > last)) ? splat(-INFINITY) : load(scores));
            }
        }
    }

    // Turns the scores into weights, and rescales what was summed under a lower highest score.
    void weigh(Panel panel, size_t keys) {
        const size_t width = panel.width;
        for (uint32_t lane = 0; lane < width; lane += kLanes) {
            const size_t first = panel.first + lane;
            float *scores = scores_ + lane;
            const Floats before = load(highest_ + first);
            Floats highest = before;
            for (size_t key = 0; key < keys; ++key) {
                highest = maximum(highest, load(scores + key * width));
            }
            const Floats shrink = softmax_weight(before - highest);
            Floats total = pinned(load(total_ + first) * shrink);
            for (size_t key = 0; key < keys; ++key) {
                const Floats weights = softmax_weight(load(scores + key * width) - highest);
                store(scores + key * width, weights);
                total += weights;
            }
            store(highest_ + first, highest);
            store(total_ + first, total);

            float *weighted = weighted_of(panel) + lane;
            for (size_t i = 0, size = value_size_; i < size; ++i) {
                store(weighted + i * width, load(weighted + i * width) * shrink);
            }
        }
    }

    uint32_t count_;
    uint32_t key_size_;
    uint32_t value_size_;
    float *scores_;
    float *queries_;
    float *weighted_;

    // By query. Positions are floats, so that they compare in the same lanes as the scores.
    float highest_[kMaxLaneQueries];
    float total_[kMaxLaneQueries];
    float first_seen_[kMaxLaneQueries];
    float last_seen_[kMaxLaneQueries];
};

// Rows that are a power of two apart would fall into a few sets of the L1 cache, so a tile is
// copied together. The same rows of the next tile are asked for meanwhile.
void copy_tile(StridedRows rows, size_t first, uint32_t count, uint32_t size, float *out) {
    const auto ahead = static_cast<ptrdiff_t>(sizeof(float) * kTileKeys * rows.stride);
    for (size_t key = 0; key < count; ++key) {
        const float *row = rows.data + (first + key) * rows.stride;
        for_lanes(size, [&](Lanes lanes) BP_INLINE {
            prefetch(row + lanes.first, ahead);
            lanes.write(out + key * size, lanes.read(row));
        });
    }
}

Half *latent_row(const LatentRows &rows, uint32_t index) {
    return reinterpret_cast<Half *>(rows.page_zero) +
           rows.pages[index / rows.page_rows] * rows.page_stride +
           size_t{index % rows.page_rows} * rows.size;
}

// Widens the rows from `first` on, and asks for those of the next tile that lie before `end`.
void widen_tile(const LatentRows &rows, uint32_t first, uint32_t end, float *out) {
    for (uint32_t index = first; index < std::min(first + kTileKeys, end); ++index) {
        const Half *row = latent_row(rows, index);
        const Half *next = latent_row(rows, std::min(index + kTileKeys, end - 1));
        for (uint32_t i = 0, size = rows.size; i < size; i += kLanes, out += kLanes) {
            prefetch(next + i, 0);
            store(out, load(row + i));
        }
    }
}

} // namespace

void attend_both_ways(const EncoderBlock &block) {
    const uint32_t size = block.head_size;
    const uint32_t reach = block.window == 0 ? block.length : block.window - 1;
    const auto first_seen = [&](uint32_t at) { return at - std::min(at, reach); };
    const auto last_seen = [&](uint32_t at) { return at + std::min(reach, block.length - 1 - at); };

    QueryLanes lanes(block.count, size, size, block.scratch);
    lanes.set_queries(block.queries, 0, size, block.scale);
    for (uint32_t query = 0; query < block.count; ++query) {
        lanes.set_visible(query, first_seen(block.first + query), last_seen(block.first + query));
    }
    float *keys = lanes.spare();
    float *values = keys + size_t{kTileKeys} * size;
    const uint32_t end = last_seen(block.first + block.count - 1) + 1;
    for (uint32_t first = first_seen(block.first) / kTileKeys * kTileKeys; first < end;
         first += kTileKeys) {
        const uint32_t count = std::min(kTileKeys, end - first);
        copy_tile(block.keys, first, count, size, keys);
        copy_tile(block.values, first, count, size, values);
        lanes.add({keys, values, size, first, count});
    }
    lanes.write_results(block.out, block.queries.stride);
}

void store_latent(const LatentRows &rows, uint32_t index, uint32_t offset, const float *from,
                  uint32_t count) {
    Half *row = latent_row(rows, index) + offset;
    for (uint32_t i = 0; i < count; i += kLanes) {
        store(row + i, load(from + i));
    }
}

void attend_latent(const LatentBlock &block) {
    const uint32_t size = block.cache.size;
    const uint32_t latent = block.latent_size;
    QueryLanes lanes(block.count, size, latent, block.scratch);
    lanes.set_queries({block.queries, latent}, 0, latent, block.scale);
    lanes.set_queries({block.rotated_queries, size - latent}, latent, size - latent, block.scale);
    for (uint32_t query = 0; query < block.count; ++query) {
        lanes.set_visible(query, 0,
                          block.first_position + (block.first_head + query) / block.head_count);
    }
    float *rows = lanes.spare();
    for (uint32_t first = block.begin; first < block.end; first += kTileKeys) {
        widen_tile(block.cache, first, block.end, rows);
        lanes.add({rows, rows, size, first, std::min(kTileKeys, block.end - first)});
    }
    lanes.write_results(block.out, latent);
    if (block.weights) {
        lanes.write_weights(block.weights);
    }
}

void score_blocks(const IndexerBlock &block) {
    const uint32_t size = block.cache.size;
    const uint32_t count = block.tokens * block.head_count;
    float *scores = block.scratch;
    float *keys = scores + size_t{kTileKeys} * kMaxPanelQueries;
    float *queries = keys + size_t{kTileKeys} * size;
    for_panels(count, [&](Panel panel) {
        turn_rows(panel, {block.queries, size}, size, 1, queries + size_t{panel.first} * size);
    });
    for (size_t token = 0; token < block.tokens; ++token) {
        std::memset(block.scores + token * block.score_stride + block.begin, 0,
                    sizeof(float) * (block.end - block.begin));
    }
    for (uint32_t first = block.begin; first < block.end; first += kTileKeys) {
        const uint32_t key_count = std::min(kTileKeys, block.end - first);
        widen_tile(block.cache, first, block.end, keys);
        for_panels(count, [&](Panel panel) {
            multiply_keys(keys, size, key_count, queries + size_t{panel.first} * size, size, panel,
                          scores);
            for (size_t i = 0; i < size_t{key_count} * panel.width; i += kLanes) {
                store(scores + i, maximum(load(scores + i), Floats{}));
            }
            for (uint32_t lane = 0; lane < panel.count; ++lane) {
                const size_t token = (panel.first + lane) / block.head_count;
                float *sums = block.scores + token * block.score_stride + first;
                for (size_t key = 0; key < key_count; ++key) {
                    sums[key] += scores[key * panel.width + lane];
                }
            }
        });
    }
}

} // namespace backplane::cpu::BP_CPU_VARIANT
