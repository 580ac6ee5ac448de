// BP_OP_SAMPLE, with no sort.
//
// Each block adjusts a slice of a row, and notes the best key in each group of 128 logits. The last
// block to finish then chooses. Top-k, top-p and the draw all ask at which key a running sum of
// weights reaches a target, and one radix search answers that. It skips the groups whose best key
// is too low to matter.
#include "../sample_arguments.hpp"
#include "ranking.cuh"

namespace backplane::cuda {
namespace {

using Mass = unsigned long long;

constexpr uint32_t kWarps = kSampleThreads / kWarpSize;
constexpr int kLaneLogits = kSampleGroup / kWarpSize;
constexpr int kGroupsInFlight = 4;
constexpr uint32_t kBinBits = 10; // a bin for each thread
constexpr uint32_t kMaxListed = 2048;

// Weights are whole numbers, so that their sums do not depend on the order of the threads. The best
// token weighs 2^31, and one that is this much less likely in nats weighs nothing.
constexpr float kBestWeight = 0x1p31f;
constexpr float kNegligible = 22.2f;

// It is finite, so that subtracting it from -infinity gives a number.
constexpr float kBelowAnyLogit = -3e38f;

static_assert(kSampleThreads == 1 << kBinBits);

// Returns the lowest key of a logit that is at least `value` and above -infinity.
BP_DEVICE Key lowest_key(float value) {
    return make_key(fmaxf(value, -3.40282347e38f), ~0U);
}

// Zero is neutral for Highest on keys, but not on floats.
BP_DEVICE float block_highest(float x) {
    return value_of(reduce_block(make_key(x, 0), Highest{}));
}

// Combines the threads' sums.
BP_DEVICE ExponentialSum block_sum(ExponentialSum own) {
    const float highest = block_highest(own.highest);
    return {highest, reduce_block(own.total * __expf(own.highest - highest), Sum{})};
}

struct Row {
    float *logits;
    uint32_t width;
    const uint32_t *mask; // may be null
    Key *group_keys;

    BP_DEVICE uint32_t group_count() const { return divide_up(width, kSampleGroup); }

    static BP_DEVICE uint32_t token(uint32_t group, int i) {
        return group * kSampleGroup + i * kWarpSize + lane_index();
    }

    // The block's threads deal them out.
    template <class Body>
    BP_DEVICE void for_each_group_key(Body body) const {
        for (uint32_t group = threadIdx.x; group < group_count(); group += kSampleThreads) {
            body(__ldcg(group_keys + group));
        }
    }

    // Tokens that are outside the mask or past the end get -infinity.
    BP_DEVICE void load(uint32_t group, float (&own)[kLaneLogits]) const {
        if (!mask && group < width / kSampleGroup) {
            const float *first = logits + token(group, 0);
            BP_UNROLL
            for (int i = 0; i < kLaneLogits; ++i) {
                own[i] = __ldcg(first + i * kWarpSize);
            }
            return;
        }
        BP_UNROLL
        for (int i = 0; i < kLaneLogits; ++i) {
            const uint32_t at = token(group, i);
            const uint32_t allowed = at >= width ? 0 : mask ? __ldg(mask + at / kWarpSize) : ~0U;
            const float logit = at < width ? __ldcg(logits + at) : 0;
            own[i] = (allowed >> lane_index() & 1) != 0 ? logit : -INFINITY;
        }
    }
};

// Notes the best keys of some groups, and returns the sum of their exponentials.
BP_DEVICE ExponentialSum survey(const Row &row, uint32_t begin, uint32_t end) {
    ExponentialSum sum{kBelowAnyLogit, 0};
    for (uint32_t first = begin + warp_index(); first < end; first += kGroupsInFlight * kWarps) {
        float own[kGroupsInFlight][kLaneLogits];
        BP_UNROLL
        for (int i = 0; i < kGroupsInFlight; ++i) {
            if (first + i * kWarps < end) {
                row.load(first + i * kWarps, own[i]);
            }
        }
        BP_UNROLL
        for (int i = 0; i < kGroupsInFlight; ++i) {
            const uint32_t group = first + i * kWarps;
            if (group >= end) {
                break;
            }
            float best = own[i][0];
            uint32_t best_token = Row::token(group, 0);
            BP_UNROLL
            for (int j = 1; j < kLaneLogits; ++j) {
                best_token = own[i][j] > best ? Row::token(group, j) : best_token;
                best = fmaxf(best, own[i][j]);
            }
            const float highest = fmaxf(sum.highest, best);
            sum = {highest, sum.total * __expf(sum.highest - highest)};
            BP_UNROLL
            for (const float logit : own[i]) {
                sum.total += __expf(logit - highest);
            }
            const Key key = reduce_warp(make_key(best, best_token), Highest{});
            if (lane_index() == 0) {
                row.group_keys[group] = key;
            }
        }
    }
    return block_sum(sum);
}

// Changes the logits of some groups in place. Each adjustment then keeps the logit as it was.
BP_DEVICE void adjust(const Row &row, const RowSampling &sampling, uint32_t begin, uint32_t end) {
    for (uint32_t i = threadIdx.x; i < sampling.adjustment_count; i += kSampleThreads) {
        bp_adjustment &adjustment = sampling.adjustments[i];
        if (adjustment.token / kSampleGroup - begin < end - begin) {
            const float logit = __ldcg(row.logits + adjustment.token);
            const float biased = logit + adjustment.bias;
            row.logits[adjustment.token] = (biased > 0 ? biased / adjustment.repeat_penalty
                                                       : biased * adjustment.repeat_penalty) -
                                           adjustment.penalty;
            adjustment.bias = logit;
        }
    }
    __syncthreads();
}

// Calls body(key) once for each token whose key lies between two others, and for some more.
template <class Body>
BP_DEVICE void for_each_token(const Row &row, Key highest, Key lowest, Body body) {
    const float ceiling = value_of(highest);
    const float floor = value_of(lowest);
    for (uint32_t first = warp_index(); first < row.group_count(); first += kSampleThreads) {
        const uint32_t own_group = first + lane_index() * kWarps;
        uint32_t wanted =
            __ballot_sync(kAllLanes, own_group < row.group_count() &&
                                         __ldcg(row.group_keys + own_group) >= lowest);
        while (wanted != 0) {
            uint32_t groups[kGroupsInFlight];
            float own[kGroupsInFlight][kLaneLogits];
            BP_UNROLL
            for (int i = 0; i < kGroupsInFlight; ++i) {
                groups[i] = wanted != 0 ? first + (__ffs(wanted) - 1) * kWarps : BP_NONE;
                wanted &= wanted - 1;
                if (groups[i] != BP_NONE) {
                    row.load(groups[i], own[i]);
                }
            }
            BP_UNROLL
            for (int i = 0; i < kGroupsInFlight && groups[i] != BP_NONE; ++i) {
                BP_UNROLL
                for (int j = 0; j < kLaneLogits; ++j) {
                    if (own[i][j] >= floor && own[i][j] <= ceiling) {
                        body(make_key(own[i][j], Row::token(groups[i], j)));
                    }
                }
            }
        }
    }
}

// The tokens that the filters may keep. Where they are few, they are listed in shared memory.
class Candidates {
public:
    BP_DEVICE Candidates(const Row &row, Key best, Key lowest) : row_(row) {
        __shared__ uint32_t count;
        if (threadIdx.x == 0) {
            count = 0;
        }
        __syncthreads();
        uint32_t place = 0;
        for_each_token(row, best, lowest, [&](Key key) {
            // Once the list has overflowed, no thread needs to count on.
            if (key >= lowest && place < kMaxListed) {
                place = atomicAdd(&count, 1);
                if (place < kMaxListed) {
                    list()[place] = key;
                }
            }
        });
        __syncthreads();
        count_ = count;
    }

    template <class Body>
    BP_DEVICE void operator()(Key highest, Key lowest, Body body) const {
        if (count_ > kMaxListed) {
            for_each_token(row_, highest, lowest, body);
            return;
        }
        for (uint32_t i = threadIdx.x; i < count_; i += kSampleThreads) {
            body(list()[i]);
        }
    }

private:
    static BP_DEVICE Key *list() {
        __shared__ Key keys[kMaxListed];
        return keys;
    }

    const Row &row_;
    uint32_t count_;
};

// Gives each token a weight of 1, or its probability at a temperature.
struct Weigher {
    float best;
    float sharpness; // log2(e) / temperature, or 0 to count

    BP_DEVICE uint32_t operator()(Key key) const {
        return sharpness == 0 ? 1
                              : __float2uint_rn(kBestWeight *
                                                two_to(fminf(value_of(key) - best, 0) * sharpness));
    }
};

// A running sum reaches it at `fixed` plus `share` of the whole sum.
struct Target {
    Mass fixed;
    float share;
};

struct Bins {
    uint32_t low[kSampleThreads]; // of the sum of the weights
    uint32_t high[kSampleThreads];
    Key member[kSampleThreads];
    Mass by_warp[kWarps];

    // Of the bin in which the sum reaches the target.
    uint32_t found;
    Mass rest_of_target;
    Key only_member; // 0 if it has several
};

BP_DEVICE Bins &shared_bins() {
    __shared__ Bins bins;
    return bins;
}

// Cuts a range of keys into at most a bin for each thread, the best first. Keys crowd into a few
// exponents, so a wide range is cut by value instead, at multiples of a power of two.
class Cut {
public:
    BP_DEVICE Cut(Key highest, Key lowest)
        : highest_(highest), lowest_(lowest),
          shift_(max(0, 64 - __clzll(highest - lowest) - static_cast<int>(kBinBits))) {
        constexpr float kMaxSteps = kSampleThreads - 2;
        const float span = value_of(highest) - value_of(lowest);
        if (span > 0.25f && span < kMaxSteps && fabsf(value_of(highest)) < 1024) {
            steps_ = __uint_as_float(__float_as_uint(kMaxSteps / span) & 0x7f800000);
            top_ = floorf(value_of(highest) * steps_);
        }
    }

    BP_DEVICE Key highest() const { return highest_; }
    BP_DEVICE Key lowest() const { return lowest_; }
    BP_DEVICE bool has(Key key) const { return highest_ - key <= highest_ - lowest_; }

    BP_DEVICE uint32_t bin(Key key) const {
        return steps_ != 0 ? static_cast<uint32_t>(top_ - floorf(value_of(key) * steps_))
                           : static_cast<uint32_t>((highest_ - key) >> shift_);
    }

    BP_DEVICE Cut within(uint32_t bin) const {
        if (steps_ != 0) {
            const float edge = top_ - static_cast<float>(bin);
            const float step = inverse_of_power(steps_);
            return {min(highest_, lowest_key((edge + 1) * step) - 1),
                    max(lowest_, lowest_key(edge * step))};
        }
        const Key highest = highest_ - (Key{bin} << shift_);
        return {highest, highest - min(highest - lowest_, (Key{1} << shift_) - 1)};
    }

private:
    Key highest_;
    Key lowest_;
    int shift_;
    float steps_ = 0; // of value in a unit, where the cut is by value
    float top_ = 0;
};

// Goes down the keys from `highest` to `lowest`, and returns the one at which the running sum of
// their weights reaches the target, or else the last that has any weight. Each round sorts the keys
// into bins, and the next looks into one of those.
template <class Keys>
BP_DEVICE Key search(const Keys &keys, Key highest, Key lowest, Weigher weigh, Target target) {
    Bins &bins = shared_bins();
    for (Cut cut(highest, lowest);; cut = cut.within(bins.found)) {
        bins.low[threadIdx.x] = 0;
        bins.high[threadIdx.x] = 0;
        __syncthreads();
        keys(cut.highest(), cut.lowest(), [&](Key key) {
            const uint32_t weight = cut.has(key) ? weigh(key) : 0;
            if (weight != 0) {
                const uint32_t bin = cut.bin(key);
                const uint32_t before = atomicAdd(bins.low + bin, weight);
                if (before + weight < before) {
                    atomicAdd(bins.high + bin, 1);
                } else if (before == 0) {
                    atomicExch(bins.member + bin, key);
                }
            }
        });
        __syncthreads();

        const Mass own = Mass{bins.high[threadIdx.x]} << 32 | bins.low[threadIdx.x];
        Mass through = running_sum(own);
        if (lane_index() == kWarpSize - 1) {
            bins.by_warp[threadIdx.x / kWarpSize] = through;
        }
        __syncthreads();
        const Mass warps = running_sum(bins.by_warp[lane_index()]);
        const Mass total = __shfl_sync(kAllLanes, warps, kWarps - 1);
        const Mass earlier = __shfl_sync(kAllLanes, warps, threadIdx.x / kWarpSize - 1);
        through += threadIdx.x < kWarpSize ? 0 : earlier;
        if (total == 0) {
            return lowest;
        }
        const Mass share = static_cast<Mass>(target.share * static_cast<float>(total));
        const Mass wanted = min(max(target.fixed + share, Mass{1}), total);
        if (through - own < wanted && wanted <= through) {
            bins.found = threadIdx.x;
            bins.rest_of_target = wanted - (through - own);
            const Key member = bins.member[threadIdx.x];
            bins.only_member = weigh(member) == own ? member : 0;
        }
        __syncthreads();
        if (bins.only_member != 0) {
            return bins.only_member;
        }
        target = {bins.rest_of_target, 0};
    }
}

// Returns the best key but one.
BP_DEVICE Key runner_up(const Row &row, Key best) {
    Key second = 0;
    const auto consider = [&](Key key) { second = key != best ? max(second, key) : second; };
    if (threadIdx.x < kWarpSize) {
        const uint32_t group = index_of(best) / kSampleGroup;
        float own[kLaneLogits];
        row.load(group, own);
        BP_UNROLL
        for (int i = 0; i < kLaneLogits; ++i) {
            consider(make_key(own[i], Row::token(group, i)));
        }
    }
    row.for_each_group_key(consider);
    return reduce_block(second, Highest{});
}

struct Choice {
    Key key;
    bool is_drawn; // from several tokens
};

// Steps 3 to 6 of the operation. `total` is the sum of exp(z - the best z) over all tokens.
BP_DEVICE Choice draw(const Row &row, const RowSampling &sampling, Key best, float total) {
    constexpr float kLog2E = 1.44269504f;
    const float best_logit = value_of(best);
    const Weigher count{};
    const bool has_top_k = sampling.top_k != 0 && sampling.top_k < row.width;
    const Key likely = lowest_key(best_logit + logf(sampling.min_p));
    if (sampling.top_k == 1 || runner_up(row, best) < likely) {
        return {best, false};
    }

    Key lowest = lowest_key(best_logit - kNegligible * fmaxf(sampling.temperature, 1));
    if (!has_top_k) {
        lowest = max(lowest, likely);
    } else if (sampling.top_k <= row.group_count()) {
        // The k best groups have k tokens at least as good as the worst of their keys.
        const auto group_keys = [&](Key /*highest*/, Key /*lowest*/, auto body) {
            row.for_each_group_key(body);
        };
        const Key bound = search(group_keys, best, 1, count, {sampling.top_k, 0});
        lowest = max(lowest, bound);
    }
    lowest = min(lowest, best);
    const Candidates candidates(row, best, lowest);

    // The searches share their code, which is long.
    enum Stage { kTopK, kTopP, kDraw };
    bool is_drawn = sampling.top_p >= 1;
#pragma unroll 1
    for (int stage = has_top_k ? kTopK : kTopP; stage <= kDraw && lowest != best; ++stage) {
        Weigher weigh = count;
        Target target{sampling.top_k, 0};
        if (stage == kTopP) {
            if (sampling.top_p >= 1) {
                continue;
            }
            weigh = {best_logit, kLog2E};
            target = has_top_k ? Target{0, sampling.top_p}
                               : Target{static_cast<Mass>(sampling.top_p * total * kBestWeight), 0};
        } else if (stage == kDraw) {
            is_drawn = true;
            lowest = max(lowest, likely);
            weigh = {best_logit, fminf(fmaxf(kLog2E / sampling.temperature, 1e-30f), 1e30f)};
            target = {1, sampling.draw};
        }
        lowest = search(candidates, best, lowest, weigh, target);
    }
    return {lowest, is_drawn};
}

} // namespace

// Grid: rows, slices.
BP_KERNEL(sample, SampleArguments, kSampleThreads, 1) {
    const RowSampling sampling = args.rows[blockIdx.x];
    Row row{.logits = args.logits + size_t{blockIdx.x} * args.width, .width = args.width};
    row.group_keys = args.group_keys + size_t{blockIdx.x} * row.group_count();
    SampleSlice *slices = args.slices + blockIdx.x * gridDim.y;
    const uint32_t begin = row.group_count() * blockIdx.y / gridDim.y;
    const uint32_t end = row.group_count() * (blockIdx.y + 1) / gridDim.y;
    begin_kernel();

    SampleSlice slice;
    slice.original = slice.adjusted = survey(row, begin, end);
    if (sampling.adjustment_count != 0 || sampling.mask) {
        adjust(row, sampling, begin, end);
        row.mask = sampling.mask;
        slice.adjusted = survey(row, begin, end);
    }
    if (threadIdx.x == 0) {
        slices[blockIdx.y] = slice;
    }
    if (!is_last_to_arrive(args.arrivals + blockIdx.x, gridDim.y)) {
        return;
    }

    // Every warp adds up the slices for itself.
    const float4 sums = lane_index() < gridDim.y
                            ? __ldcg(reinterpret_cast<const float4 *>(slices + lane_index()))
                            : float4{kBelowAnyLogit, 0, kBelowAnyLogit, 0};
    Key best = 0;
    row.for_each_group_key([&](Key key) { best = max(best, key); });
    best = reduce_block(best, Highest{});
    const float highest = reduce_lanes(sums.x, Highest{});
    const float2 totals = reduce_lanes(
        float2{sums.y * __expf(sums.x - highest), sums.w * __expf(sums.z - value_of(best))}, Sum{});
    const float log_sum = highest + logf(totals.x);

    const bool can_choose = log_sum == log_sum && value_of(best) > -INFINITY;
    const auto [chosen, is_drawn] = can_choose && sampling.temperature > 0
                                        ? draw(row, sampling, best, totals.y)
                                        : Choice{best, false};
    const uint32_t token = min(index_of(chosen), args.width - 1);

    float *out = args.out + kSampleWidth * blockIdx.x;
    bool is_adjusted = false;
    for (uint32_t i = threadIdx.x; can_choose && i < sampling.adjustment_count;
         i += kSampleThreads) {
        if (sampling.adjustments[i].token == token) {
            is_adjusted = true;
            out[1] = __ldcg(&sampling.adjustments[i].bias);
        }
    }
    is_adjusted = __syncthreads_or(is_adjusted);
    if (threadIdx.x == 0) {
        args.choices[blockIdx.x] = static_cast<int32_t>(token);
        out[0] = static_cast<float>(token);
        out[2] = log_sum;
        out[3] = is_drawn ? 1 : 0;
        if (!is_adjusted) {
            out[1] = can_choose ? value_of(chosen) : NAN;
        }
    }
}

} // namespace backplane::cuda
