// Latent attention, in which one cached row is both the key and the value of all heads.
//
// A block takes 32 queries through the context in chunks of 32 positions. Each warp has 64 columns
// of the latent, which it loads straight into registers and uses twice: for its part of the scores
// and, transposed, for its columns of the result. Only the scores pass through shared memory.
#include "latent.cuh"
#include "tensor_cores.cuh"

namespace backplane::cuda {
namespace {

constexpr uint32_t kThreads = kLatentWarps * kWarpSize;
constexpr uint32_t kChunk = 32;
constexpr int kOctets = kChunk / 8;
constexpr int kQueryTiles = kLatentQueries / kTileRows;

// A lane has 8 consecutive columns of a group of 32, and a warp has two groups of the latent. The
// two groups of the rotated key are dealt out by octets of positions.
constexpr int kGroups = 2;

BP_DEVICE uint32_t latent_column(uint32_t warp, int group) {
    return 32 * (kGroups * warp + group) + 8 * quad_lane();
}

BP_DEVICE uint32_t rotated_column(uint32_t warp) {
    return 32 * (warp / kOctets) + 8 * quad_lane();
}

// The queries of a block, which is the one with this number in its run or token.
struct BlockQueries {
    uint32_t heads;
    uint32_t first_token;
    uint32_t first_position;
    uint32_t count; // in the run or token
    uint32_t first;

    // The late runs or tokens go first.
    BP_DEVICE BlockQueries(const LatentAttentionArguments &args, uint32_t block)
        : heads(args.head_count), first(block * kLatentQueries) {
        const uint32_t item = gridDim.z - 1 - blockIdx.z;
        first_token = args.takes_runs       ? args.step.query_runs[2 * item]
                      : args.decoded_tokens ? args.decoded_tokens[item]
                                            : item;
        first_position = args.step.positions[first_token];
        count = (args.takes_runs ? args.step.query_runs[2 * item + 1] : 1) * heads;
    }

    BP_DEVICE bool has(uint32_t member) const { return first + member < count; }

    // The last query of the run stands in for those that the block lacks.
    BP_DEVICE uint32_t in_run(uint32_t member) const { return min(first + member, count - 1); }
    BP_DEVICE size_t in_step(uint32_t member) const {
        return size_t{first_token} * heads + in_run(member);
    }
    BP_DEVICE uint32_t position(uint32_t member) const {
        return first_position + in_run(member) / heads;
    }
    BP_DEVICE uint32_t latest() const { return position(kLatentQueries - 1); }

    // A split has at least a page. Those past the latest position do not exist.
    BP_DEVICE uint32_t split_positions(const LatentAttentionArguments &args) const {
        return divide_up(latest() / kPage + 1, args.split_count) * kPage;
    }

    // Returns the first of a query's splits.
    BP_DEVICE LatentPartial *partials(const LatentAttentionArguments &args, uint32_t member) const {
        return args.partials + (blockIdx.z * args.most_queries + first + member) * args.split_count;
    }
};

// Eight elements of a query as f16, with NaN for any that f16 cannot hold.
BP_DEVICE uint4 load_query(const float *query, uint32_t column, uint32_t width, float scale) {
    if (column >= width) {
        return {};
    }
    const float4 low = *reinterpret_cast<const float4 *>(query + column);
    const float4 high = *reinterpret_cast<const float4 *>(query + column + 4);
    return {checked_halves(low.x * scale, low.y * scale),
            checked_halves(low.z * scale, low.w * scale),
            checked_halves(high.x * scale, high.y * scale),
            checked_halves(high.z * scale, high.w * scale)};
}

// A warp's columns of a chunk, with a position of each octet in each quad.
struct Keys {
    uint4 latent[kOctets][kGroups];
    uint4 rotated;

    BP_DEVICE void load(const LatentAttentionArguments &args, const uint16_t *chunk,
                        uint32_t warp) {
        const auto eight = [&](uint32_t octet, uint32_t column, uint32_t end) {
            const uint16_t *from = chunk + (8 * octet + quad_index()) * args.cache.width + column;
            return column < end ? __ldcg(reinterpret_cast<const uint4 *>(from)) : uint4{};
        };
        BP_UNROLL
        for (int i = 0; i < kOctets * kGroups; ++i) {
            latent[i / kGroups][i % kGroups] =
                eight(i / kGroups, latent_column(warp, i % kGroups), args.latent_width);
        }
        rotated = eight(warp % kOctets, args.latent_width + rotated_column(warp), args.cache.width);
    }
};

// The pitches spread the rows over the banks.
struct Exchange {
    alignas(16) float scores[kLatentWarps][kLatentQueries][kChunk + 8];
    alignas(16) uint16_t weights[kLatentQueries][kChunk + 8];
    float factors[kLatentQueries]; // of what each query has summed
};

// Eight threads keep the softmax of one query, and each has four positions of a chunk.
struct Softmax {
    float highest = kBelowAnyScore;
    float total = 0; // this thread's part

    // The query sees the first `visible` positions of the chunk.
    BP_DEVICE void add_chunk(Exchange &exchange, int visible) {
        const uint32_t query = threadIdx.x / 8;
        const int first = 4 * static_cast<int>(threadIdx.x % 8);
        float scores[4] = {};
        BP_UNROLL
        for (const auto &by_query : exchange.scores) {
            const float4 part = *reinterpret_cast<const float4 *>(&by_query[query][first]);
            scores[0] += part.x;
            scores[1] += part.y;
            scores[2] += part.z;
            scores[3] += part.w;
        }
        float raised = highest;
        BP_UNROLL
        for (int i = 0; i < 4; ++i) {
            scores[i] = first + i < visible ? scores[i] : -INFINITY;
            raised = fmaxf(raised, scores[i]);
        }
        raised = reduce_lanes<8>(raised, Highest{});
        const float shrink = two_to(highest - raised);
        highest = raised;
        total *= shrink;
        BP_UNROLL
        for (float &score : scores) {
            score = two_to(score - highest);
            total += score;
        }
        *reinterpret_cast<uint2 *>(&exchange.weights[query][first]) = {
            to_halves(scores[0], scores[1]), to_halves(scores[2], scores[3])};
        if (first == 0) {
            exchange.factors[query] = shrink;
        }
    }
};

// Word w of a group's 8 columns in each lane of a quad makes one piece of the result.
using Weighted = float[kQueryTiles][kGroups][4][4];

BP_DEVICE void add_values(const Exchange &exchange, const uint32_t (&values)[kOctets][kGroups][4],
                          Weighted &weighted) {
    BP_UNROLL
    for (int tile = 0; tile < kQueryTiles; ++tile) {
        const uint32_t upper = kTileRows * tile + quad_index();
        const float factors[] = {exchange.factors[upper], exchange.factors[upper + 8]};
        BP_UNROLL
        for (int i = 0; i < 16 * kGroups; ++i) {
            weighted[tile][i / 16][i / 4 % 4][i % 4] *= factors[i % 4 / 2];
        }
        BP_UNROLL
        for (int octet = 0; octet < kOctets; octet += 2) {
            const auto pair = [&](uint32_t query, int later) {
                return reinterpret_cast<const uint32_t *>(
                    exchange.weights[query])[4 * (octet + later) + quad_lane()];
            };
            const uint4 left{pair(upper, 0), pair(upper + 8, 0), pair(upper, 1),
                             pair(upper + 8, 1)};
            BP_UNROLL
            for (int i = 0; i < 4 * kGroups; ++i) {
                multiply_add(weighted[tile][i / 4][i % 4], left, values[octet][i / 4][i % 4],
                             values[octet + 1][i / 4][i % 4]);
            }
        }
    }
}

} // namespace

// Grid: tokens. A row that f16 cannot hold spoils the results of the queries that see it, and of no
// other: the latent becomes 0, since it is also a value, and the key becomes NaN.
BP_KERNEL(store_latent, StoreLatentArguments, kRowThreads, 1) {
    release_next_kernel();
    const size_t token = blockIdx.x;
    uint16_t *row = LatentRows(args.step, args.cache, blockIdx.x).at(args.step.positions[token]);
    const uint32_t key_width = args.cache.width - args.latent_width;
    await_previous_kernel();
    bool is_spoiled = false;
    for (uint32_t column = threadIdx.x; column < args.cache.width; column += kRowThreads) {
        const float x = column < args.latent_width
                            ? args.latent[token * args.latent_width + column]
                            : args.key[token * key_width + column - args.latent_width];
        is_spoiled |= !(fabsf(x) <= kLargestHalf);
        row[column] = to_half(x);
    }
    if (__syncthreads_or(is_spoiled)) {
        for (uint32_t column = threadIdx.x; column < args.cache.width; column += kRowThreads) {
            row[column] = to_half(column < args.latent_width ? 0 : NAN);
        }
    }
}

// Grid: the blocks of queries of a run or a token; splits; runs or tokens.
BP_KERNEL(attend_latent, LatentAttentionArguments, kThreads, 1) {
    release_next_kernel();
    const BlockQueries block(args, blockIdx.x);
    const uint32_t begin = blockIdx.y * block.split_positions(args);
    const uint32_t end = min(begin + block.split_positions(args), block.latest() + 1);
    if (!block.has(0) || begin >= end) {
        return;
    }
    const LatentRows rows(args.step, args.cache, block.first_token);
    const uint32_t warp = warp_index();
    const auto prefetch = [&](uint32_t position) {
        if (position < end && (!args.takes_runs || args.split_count > 1)) {
            const uint32_t share = kChunk / kLatentWarps * args.cache.width;
            prefetch_lines(rows.at(position) + warp * share, sizeof(uint16_t) * share);
        }
    };
    prefetch(begin);
    prefetch(begin + kChunk);
    await_previous_kernel();

    Keys keys;
    keys.load(args, rows.at(begin), warp);
    const uint32_t rotated_width = args.cache.width - args.latent_width;
    const float scale = kLog2E * args.scale;
    uint4 queries[2 * kQueryTiles][kGroups + 1];
    BP_UNROLL
    for (int row = 0; row < 2 * kQueryTiles; ++row) {
        const size_t query = block.in_step(8 * row + quad_index());
        BP_UNROLL
        for (int group = 0; group < kGroups; ++group) {
            queries[row][group] = load_query(args.queries + query * args.latent_width,
                                             latent_column(warp, group), args.latent_width, scale);
        }
        queries[row][kGroups] = load_query(args.rotated_queries + query * rotated_width,
                                           rotated_column(warp), rotated_width, scale);
    }

    __shared__ Exchange exchange;
    Softmax softmax;
    Weighted weighted = {};
    const uint32_t own_position = block.position(threadIdx.x / 8);
#pragma unroll 1
    for (uint32_t chunk = begin; chunk < end; chunk += kChunk) {
        uint32_t values[kOctets][kGroups][4];
        BP_UNROLL
        for (int octet = 0; octet < kOctets; ++octet) {
            BP_UNROLL
            for (int tile = 0; tile < kQueryTiles; ++tile) {
                const uint4(&upper)[kGroups + 1] = queries[2 * tile];
                const uint4(&lower)[kGroups + 1] = queries[2 * tile + 1];
                float sums[4] = {};
                BP_UNROLL
                for (int group = 0; group < kGroups; ++group) {
                    multiply_rows(sums, upper[group], lower[group], keys.latent[octet][group]);
                }
                if (octet == warp % kOctets) {
                    multiply_rows(sums, upper[kGroups], lower[kGroups], keys.rotated);
                }
                BP_UNROLL
                for (int row = 0; row < 2; ++row) {
                    float *scores =
                        exchange.scores[warp][kTileRows * tile + 8 * row + quad_index()];
                    reinterpret_cast<float2 *>(scores)[4 * octet + quad_lane()] = {
                        sums[2 * row], sums[2 * row + 1]};
                }
            }
            BP_UNROLL
            for (int group = 0; group < kGroups; ++group) {
                const uint4 &words = keys.latent[octet][group];
                values[octet][group][0] = transpose_matrix(words.x);
                values[octet][group][1] = transpose_matrix(words.y);
                values[octet][group][2] = transpose_matrix(words.z);
                values[octet][group][3] = transpose_matrix(words.w);
            }
        }
        if (chunk + kChunk < end) {
            keys.load(args, rows.at(chunk + kChunk), warp);
        }
        prefetch(chunk + 2 * kChunk);
        __syncthreads();
        softmax.add_chunk(exchange, static_cast<int>(own_position + 1 - chunk));
        __syncthreads();
        add_values(exchange, values, weighted);
    }

    const bool is_split = args.split_count > 1;
    const auto partial_of = [&](uint32_t member) -> LatentPartial & {
        return block.partials(args, member)[blockIdx.y];
    };
    const float total = reduce_lanes<8>(softmax.total, Sum{});
    __syncthreads();
    if (const uint32_t member = threadIdx.x / 8; threadIdx.x % 8 == 0) {
        exchange.factors[member] = is_split ? 1 : __fdividef(1, total);
        if (is_split && block.has(member)) {
            partial_of(member).highest = softmax.highest;
            partial_of(member).total = total;
        }
    }
    __syncthreads();
    BP_UNROLL
    for (int i = 0; i < 2 * kQueryTiles * kGroups; ++i) {
        const int row = i / kGroups;
        const uint32_t member = 8 * row + quad_index();
        const uint32_t column = latent_column(warp, i % kGroups);
        if (!block.has(member) || column >= args.latent_width) {
            continue;
        }
        const size_t query = block.in_step(member);
        float *out = is_split ? partial_of(member).weighted : args.out + query * args.latent_width;
        const float factor = exchange.factors[member];
        const auto &pieces = weighted[row / 2][i % kGroups];
        const int at = row % 2 * 2;
        BP_UNROLL
        for (int word = 0; word < 4; word += 2) {
            *reinterpret_cast<float4 *>(out + column + 2 * word) = {
                factor * pieces[word][at], factor * pieces[word][at + 1],
                factor * pieces[word + 1][at], factor * pieces[word + 1][at + 1]};
        }
    }
}

// Grid: the queries of a run or a token; 128 columns; runs or tokens. The warps deal out the
// splits.
BP_KERNEL(merge_latent, LatentAttentionArguments, kThreads, 1) {
    release_next_kernel();
    const BlockQueries block(args, blockIdx.x / kLatentQueries);
    const uint32_t member = blockIdx.x % kLatentQueries;
    if (!block.has(member)) {
        return;
    }
    const uint32_t count = block.latest() / block.split_positions(args) + 1;
    const LatentPartial *partials = block.partials(args, member);
    const uint32_t first_column = blockIdx.y * 4 * kWarpSize;
    await_previous_kernel();

    float highest = kBelowAnyScore;
    for (uint32_t split = lane_index(); split < count; split += kWarpSize) {
        highest = fmaxf(highest, partials[split].highest);
    }
    highest = reduce_lanes(highest, Highest{});
    float4 sums = {};
    float total = 0;
#pragma unroll 4
    for (uint32_t split = warp_index(); split < count; split += kLatentWarps) {
        const LatentPartial &partial = partials[split];
        const float share = two_to(partial.highest - highest);
        const float4 x =
            reinterpret_cast<const float4 *>(partial.weighted + first_column)[lane_index()];
        sums = {sums.x + share * x.x, sums.y + share * x.y, sums.z + share * x.z,
                sums.w + share * x.w};
        total += share * partial.total;
    }

    __shared__ float4 sums_by_warp[kLatentWarps][kWarpSize];
    __shared__ float totals[kLatentWarps];
    sums_by_warp[threadIdx.x / kWarpSize][lane_index()] = sums;
    totals[threadIdx.x / kWarpSize] = total;
    __syncthreads();
    if (threadIdx.x < 4 * kWarpSize && first_column + threadIdx.x < args.latent_width) {
        float2 both = {};
        BP_UNROLL
        for (uint32_t warp = 0; warp < kLatentWarps; ++warp) {
            both.x += reinterpret_cast<const float *>(sums_by_warp[warp])[threadIdx.x];
            both.y += totals[warp];
        }
        args.out[block.in_step(member) * args.latent_width + first_column + threadIdx.x] =
            __fdividef(both.x, both.y);
    }
}

} // namespace backplane::cuda
