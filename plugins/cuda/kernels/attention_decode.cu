// Attention for the sequences that have one token in a step, or a few. Where all have one, it also
// does the norms of heads and the write to the cache.
#include "block_softmax.cuh"
#include "partials.cuh"

namespace backplane::cuda {
namespace {

// Merging splits takes about as long as a round of four pages does.
constexpr uint32_t kSplitPages = 4;

// Returns what an RMS norm multiplies a head by. Each quad of the warp works on a head of its own.
template <int Size>
BP_DEVICE float inverse_rms(const float *head, uint32_t size, float epsilon) {
    float squares = 0;
#pragma unroll 8
    for (uint32_t element = 0; element < Size; element += 16) {
        const uint32_t own = element + 4 * quad_lane();
        const float4 x = own < size ? *reinterpret_cast<const float4 *>(head + own) : float4{};
        squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
    }
    return rsqrtf(__fdividef(reduce_lanes<4>(squares, Sum{}), size) + epsilon);
}

// Half of the block stores the token's key and value. `page` is the head's keys at `position`.
// Neither this function nor the next has a branch between its loads, so that they take the time of
// one.
template <int Size, bool IsQuantized, uint32_t HalfBlock, bool HasNorms>
BP_DEVICE void store_newest(const AttentionArguments &args, uint16_t *page, uint32_t token,
                            uint32_t position, uint32_t head) {
    HeadFactors of_key;
    HeadFactors of_value;
    if constexpr (HasNorms) {
        const bool is_key = quad_index() == 0;
        const float inverse = inverse_rms<Size>(
            (is_key ? args.keys : args.values) +
                (size_t{token} * args.head_count + head) * args.head_size,
            args.head_size, is_key ? args.norms[1].epsilon : args.norms[2].epsilon);
        const float own = (is_key ? args.norms[1].gain : args.norms[2].gain) ? inverse : 1;
        of_key = {args.norms[1].gain, __shfl_sync(kAllLanes, own, 0)};
        of_value = {args.norms[2].gain, __shfl_sync(kAllLanes, own, 4)};
    }
    constexpr int kOwn = (Size + HalfBlock - 1) / HalfBlock;
    const auto element = [](int i) { return i * HalfBlock + threadIdx.x % HalfBlock; };
    CachedElement own[kOwn];
    BP_UNROLL
    for (int i = 0; i < kOwn; ++i) {
        own[i] = load_element(args, token, head, element(i), of_key, of_value);
    }
    BP_UNROLL
    for (int i = 0; i < kOwn; ++i) {
        store_element(own[i], page, position, element(i), Size, IsQuantized);
    }
}

// The other half brings `Heads` queries into shared memory as f16, `pitch` apart. The last head
// stands in for those that the group lacks. The columns of further heads hold anything, and are
// never written out.
template <int Size, uint32_t HalfBlock, uint32_t Heads, bool HasNorm>
BP_DEVICE void stage_queries(const AttentionArguments &args, uint32_t token, uint32_t first_head,
                             uint32_t head_count, uint16_t *queries, uint32_t pitch) {
    constexpr uint32_t kHeadStride = Size < HalfBlock ? HalfBlock / Size : 1;
    const float *first = query_head(args, token, first_head);
    const auto head_of = [&](uint32_t member) {
        return first + min(member, head_count - 1) * args.head_size;
    };
    const float inverse =
        HasNorm ? inverse_rms<Size>(head_of(quad_index()), args.head_size, args.norms[0].epsilon)
                : 1;
    BP_UNROLL
    for (uint32_t part = 0; part < Size; part += HalfBlock) {
        const uint32_t element = part + threadIdx.x % Size;
        const QueryElement query(args, token, element);
        const auto member_of = [](uint32_t i) { return threadIdx.x / Size + i * kHeadStride; };
        float own[Heads / kHeadStride];
        BP_UNROLL
        for (uint32_t i = 0; i < Heads / kHeadStride; ++i) {
            own[i] = query(head_of(member_of(i)),
                           HasNorm ? HeadFactors{args.norms[0].gain,
                                                 __shfl_sync(kAllLanes, inverse, 4 * member_of(i))}
                                   : HeadFactors{});
        }
        BP_UNROLL
        for (uint32_t i = 0; i < Heads / kHeadStride; ++i) {
            queries[member_of(i) * pitch + element] = to_half(own[i]);
        }
    }
}

// The whole warp asks for the first so many slots of a page to be brought into the L2 cache.
template <int Size, bool IsQuantized>
BP_DEVICE void prefetch_page(const uint16_t *page, uint32_t slots, bool with_keys) {
    constexpr uint32_t kBytes = IsQuantized ? 1 : 2; // of an element
    constexpr uint32_t kKeyBytes = kPage * Size * kBytes;
    const auto *keys = reinterpret_cast<const std::byte *>(page);
    if (with_keys) {
        prefetch_lines(keys, Size == part_size(Size)
                                 ? min(divide_up(slots, kChunk) * kChunk, kPage) * Size * kBytes
                                 : kKeyBytes);
    }

    // A line of values has eight elements of so many slots.
    constexpr uint32_t kLineSlots = 16 / kBytes;
    if (lane_index() * kLineSlots % kPage < slots) {
        prefetch_lines(keys + kKeyBytes, kKeyBytes);
    }
    if constexpr (IsQuantized) {
        prefetch_lines(keys + 2 * kKeyBytes, kKeyBytes / 8);
    }
}

// Grid: tokens; cached heads, again for every kDecodeHeads of a group; splits, which only blocks
// of all the warps take.
template <int Size, bool IsQuantized, uint32_t Warps, bool IsSparse>
BP_DEVICE void attention_decode(const AttentionArguments &args) {
    using Softmax = BlockSoftmax<Size, IsQuantized, Warps, IsSparse>;
    constexpr uint32_t kThreads = Warps * kWarpSize;
    constexpr uint32_t kHalfBlock = kThreads / 2;
    constexpr uint32_t kRound = Softmax::kRound;
    constexpr bool kCanSplit = Warps == kAttentionWarps;
    release_next_kernel();
    const uint32_t token = decoded_token(args);
    const uint32_t head = blockIdx.y % args.head_count;
    const uint32_t heads_before = blockIdx.y / args.head_count * kDecodeHeads;
    const uint32_t head_count = min(kDecodeHeads, args.group_size - heads_before);
    const uint32_t first_head = head * args.group_size + heads_before;

    // Splits get equal numbers of pages.
    const uint32_t position = args.step.positions[token];
    const uint32_t first_page = oldest_visible(args, position) / kPage;
    const uint32_t last = IsSparse ? 8 * OctetList(args, token).size() - 1 : position;
    const uint32_t page_count = last / kPage + 1 - first_page;
    const uint32_t split_pages = !kCanSplit || page_count <= 2 * kSplitPages
                                     ? page_count
                                     : max(kSplitPages, divide_up(page_count, gridDim.z));
    const uint32_t split_count = kCanSplit ? divide_up(page_count, split_pages) : 1;
    if (blockIdx.z >= split_count) {
        return;
    }
    const uint32_t begin = (first_page + blockIdx.z * split_pages) * kPage;
    const uint32_t end = min(begin + split_pages * kPage, last + 1);
    if constexpr (IsSparse) {
        await_previous_kernel(); // The blocks are not known before.
    }

    // Earlier steps have written all of the cache but the newest positions. The first keys go into
    // registers, and the rest of the first two rounds into the L2 cache. Small blocks keep
    // the memory busy without that.
    const CachedHead cached(args, token, head);
    Softmax softmax(args, cached, last, begin, end);
    softmax.load_keys(0);
    if (const uint32_t at = begin + warp_index() * kPage;
        kCanSplit && !IsSparse && at < end && (end - begin <= 2 * kRound || at < begin + kRound)) {
        prefetch_page<Size, IsQuantized>(cached.keys(at), end - at, at >= begin + kRound);
    }
    uint16_t *newest_page = cached.keys(position);
    BP_UNROLL
    for (const HeadNorm &norm : args.norms) {
        if (norm.gain && 8 * threadIdx.x < args.head_size) {
            prefetch_near(norm.gain + 8 * threadIdx.x);
        }
    }
    await_previous_kernel();

    __shared__ uint4 queries[kDecodeHeads * Softmax::kQueryPitch];
    __shared__ RoundWeights<Warps> rounds[2];
    const auto stage = [&]<uint32_t Heads, bool HasNorm>() {
        stage_queries<Size, kHalfBlock, Heads, HasNorm>(args, token, first_head, head_count,
                                                        reinterpret_cast<uint16_t *>(queries),
                                                        8 * Softmax::kQueryPitch);
    };
    if (threadIdx.x < kHalfBlock) {
        if (args.norms[0].gain) {
            stage.template operator()<kDecodeHeads, true>();
        } else if (head_count > kDecodeHeads / 2) {
            stage.template operator()<kDecodeHeads, false>();
        } else {
            stage.template operator()<kDecodeHeads / 2, false>();
        }
    } else if (args.keys && end == last + 1 && threadIdx.x - kHalfBlock < Size) {
        if (args.norms[1].gain || args.norms[2].gain) {
            store_newest<Size, IsQuantized, kHalfBlock, true>(args, newest_page, token, position,
                                                              head);
        } else {
            store_newest<Size, IsQuantized, kHalfBlock, false>(args, newest_page, token, position,
                                                               head);
        }
    }
    __syncthreads();
    softmax.reload_newest_keys();
#pragma unroll 1
    for (uint32_t round = 0; softmax.has_round(); ++round) {
        softmax.add_round(queries, rounds[round % 2]);
    }
    const auto finish = [&](uint32_t member, float highest, float total, auto for_each_element) {
        if (member >= head_count) {
            return;
        }
        const float factor = normalizer(args, first_head + member, highest, total);
        const uint32_t first_column = (first_head + member) * args.head_size;
        const auto write_to = [&](const ValueForms &out) {
            for_each_element([&](uint32_t element, float weighted) {
                if (element < args.head_size) {
                    write(out, token, first_column + element, weighted * factor);
                }
            });
        };
        if (args.out.floats) { // most of `write` then disappears
            write_to({.floats = args.out.floats, .width = args.out.width});
        } else {
            write_to({.operand = args.out.operand,
                      .width = args.out.width,
                      .is_small = args.out.is_small});
        }
    };
    if (split_count == 1) {
        softmax.for_each_head(finish);
        return;
    }

    const uint32_t head_group = blockIdx.x * gridDim.y + blockIdx.y;
    auto *by_split =
        reinterpret_cast<Partial<Size> *>(args.partials) + head_group * gridDim.z * kDecodeHeads;
    softmax.for_each_head([&](uint32_t member, float highest, float total, auto for_each_element) {
        if (member < head_count) {
            Partial<Size> &partial = by_split[blockIdx.z * head_count + member];
            for_each_element(
                [&](uint32_t element, float weighted) { partial.weighted[element] = weighted; });
            if (threadIdx.x < 4) {
                partial.highest = highest;
                partial.total = total;
            }
        }
    });
    if (is_last_to_arrive(args.arrivals + head_group, split_count)) {
        for (uint32_t i = 2 * threadIdx.x; i < head_count * Size; i += 2 * kThreads) {
            const Merged merged = merge(by_split + i / Size, head_count, split_count, i % Size);
            finish(i / Size, merged.highest, merged.total, [&](auto take) {
                take(i % Size, merged.weighted.x);
                take(i % Size + 1, merged.weighted.y);
            });
        }
    }
}

} // namespace

#define BP_ATTENTION_DECODE(name, size, warps, blocks, is_sparse)                                  \
    BP_KERNEL(name##_##size, AttentionArguments, (warps) * kWarpSize, blocks) {                    \
        attention_decode<size, false, warps, is_sparse>(args);                                     \
    }                                                                                              \
    BP_KERNEL(name##_quantized_##size, AttentionArguments, (warps) * kWarpSize, blocks) {          \
        attention_decode<size, true, warps, is_sparse>(args);                                      \
    }

BP_ATTENTION_DECODE(attention_decode, 64, kAttentionWarps, 2, false)
BP_ATTENTION_DECODE(attention_decode, 128, kAttentionWarps, 2, false)
BP_ATTENTION_DECODE(attention_decode, 256, kAttentionWarps, 2, false)
BP_ATTENTION_DECODE(attention_decode, 512, kAttentionWarps, 1, false)
BP_ATTENTION_DECODE(attention_batched, 64, kBatchedAttentionWarps, 4, false)
BP_ATTENTION_DECODE(attention_batched, 128, kBatchedAttentionWarps, 4, false)
BP_ATTENTION_DECODE(attention_sparse, 64, kAttentionWarps, 2, true)
BP_ATTENTION_DECODE(attention_sparse, 128, kAttentionWarps, 2, true)
BP_ATTENTION_DECODE(attention_sparse, 256, kAttentionWarps, 2, true)
BP_ATTENTION_DECODE(attention_sparse, 512, kAttentionWarps, 1, true)

} // namespace backplane::cuda
