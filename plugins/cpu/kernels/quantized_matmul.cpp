// Matmuls of quantized strips and 8-bit activations.
//
// One token and a few tokens unpack the weights in registers as they stream from memory. Prefill
// unpacks each chunk once, into a panel that all its tokens then use.
#include <algorithm>

#include "readers.hpp"
#include "variant.hpp"

// AVX2 has two more kernels for 8-bit quants, and a shorter look ahead. They are faster on an EPYC
// and slower on a Xeon, and give the same results.
#if BP_CPU_LANES == 8 && !defined(BP_CPU_VNNI)
#include "halved_products_avx2.hpp"
#define BP_HAS_KERNELS_FOR_AMD
#endif

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// Tokens that share one unpacking in registers, and the count from which a panel repays its stores.
constexpr int kFewTokens = std::min(4, Dot<4>::kPrefillTokens);
constexpr uint32_t kPanelTokens = 2 * kFewTokens + 1;

// Tiles that share each broadcast of activations.
template <int Tokens>
constexpr int kTiles = std::min<int>(Tokens == 1 ? 4 : 2, kStripRows / kLanes);

BP_INLINE inline Ints splat_step(const ActivationGroup &activations, int step) {
    uint32_t four = 0;
    std::memcpy(&four, activations.quants + sizeof four * step, sizeof four);
    return splat_word(four);
}

template <int Bits>
BP_INLINE inline Dot<Bits> start_dot(const ActivationGroup &activations, int part) {
    if constexpr (Bits == 6) {
        return Dot<Bits>(splat_word(activations.centring[part]));
    } else if constexpr (Bits == 5) {
        return Dot<Bits>(Dot<Bits>::mean(splat_word(activations.centring[0]),
                                         splat_word(activations.centring[1])));
    } else {
        return {};
    }
}

template <class Reader>
BP_INLINE inline Floats add_scaled(const Reader &reader, int part, uint32_t row, Ints dot,
                                   const ActivationGroup &activations, Floats sum) {
    Floats product = to_floats(dot) * splat(activations.scale);
    if constexpr (Reader::kZero != 0) {
        product = multiply_add(to_floats(dot), splat(activations.scale),
                               splat(activations.sum) * splat(-Reader::kZero));
    }
    if constexpr (Reader::kHasOffset) {
        const float of_part = Reader::kParts == 1 ? activations.sum : activations.half_sums[part];
        sum = multiply_add(reader.offset(part, row), splat(of_part), sum);
    }
    return multiply_add(reader.scale(part, row), product, sum);
}

// Of the `Lines` from `wanted` on, those that fall to one step of a group.
template <int Lines, int Step>
BP_INLINE inline void prefetch_share(uintptr_t wanted) {
    unrolled<Lines>([&](auto line) BP_INLINE {
        if constexpr (line * kGroupSteps / Lines == Step) {
            asm volatile(""); // or the compiler gathers all the requests at the start
            prefetch(reinterpret_cast<const void *>(wanted), line * kCacheLine);
        }
    });
}

// The bytes of one group of packed weights. A panel is in the cache already, and has none to ask
// for.
template <class Reader>
constexpr size_t kStreamedBytes = 0;
template <class Reader>
    requires requires { Reader::kBlockGroups; }
constexpr size_t kStreamedBytes<Reader> = sizeof(typename Reader::Block) / Reader::kBlockGroups;

// One group of a few tiles, for a few tokens. The integer sums fill the registers, so the float
// sums stay in memory. It asks for as many bytes at `wanted` as it reads, a few in each step, so
// that requests flow evenly.
template <int Tokens, class Reader>
BP_INLINE inline void add_tiles(const Reader &reader, uint32_t first_row,
                                const ActivationChunk *tokens, size_t group,
                                StripSums *__restrict sums, uintptr_t wanted) {
    constexpr size_t kBytes = kStreamedBytes<Reader> * kTiles<Tokens> * kLanes / kStripRows;
    constexpr int kSteps = kGroupSteps / Reader::kParts;
    unrolled<Reader::kParts>([&](auto part) BP_INLINE {
        Dot<Reader::kBits> dots[Tokens][kTiles<Tokens>];
        unrolled<kSteps>([&](auto step_in_part) BP_INLINE {
            constexpr int kStep = decltype(part)::value * kSteps + step_in_part;
            prefetch_share<(kBytes + kCacheLine - 1) / kCacheLine, kStep>(wanted);
            Ints quants[kTiles<Tokens>];
            unrolled<kTiles<Tokens>>([&](auto tile) BP_INLINE {
                quants[tile] = reader.template quants<kStep>(first_row + tile * kLanes);
            });
            unrolled<Tokens>([&](auto token) BP_INLINE {
                const ActivationGroup &activations = tokens[token].groups[group];
                const Ints four = splat_step(activations, kStep);
                unrolled<kTiles<Tokens>>([&](auto tile) BP_INLINE {
                    if (step_in_part == 0) {
                        dots[token][tile] = start_dot<Reader::kBits>(activations, part);
                    }
                    dots[token][tile].add(quants[tile], four);
                });
            });
        });
        unrolled<Tokens>([&](auto token) BP_INLINE {
            unrolled<kTiles<Tokens>>([&](auto tile) BP_INLINE {
                const uint32_t row = first_row + tile * kLanes;
                float *sum = sums[token].rows + row;
                store(sum, add_scaled(reader, part, row, dots[token][tile].total(),
                                      tokens[token].groups[group], load(sum)));
            });
        });
    });
}

// Packed weights are asked for `Distance` bytes ahead. As an argument it would make GCC clone this
// for panels, and forget `__restrict` in the clone.
template <class Reader, int Tokens, ptrdiff_t Distance = kPrefetchDistance>
[[gnu::noinline]] void add_chunk(const typename Reader::Block *blocks, uint32_t group_count,
                                 const ActivationChunk *tokens, StripSums *__restrict sums) {
    constexpr uint32_t kRowsAtOnce = kTiles<Tokens> * kLanes;
#pragma GCC unroll 1
    for (uint32_t group = 0; group < group_count; ++group) {
#pragma GCC unroll 1
        for (uint32_t row = 0; row < kStripRows; row += kRowsAtOnce) {
            const size_t offset =
                group * kStreamedBytes<Reader> + row * (kStreamedBytes<Reader> / kStripRows);
            add_tiles<Tokens>(Reader(blocks, group), row, tokens, group, sums,
                              reinterpret_cast<uintptr_t>(blocks) + Distance + offset);
            asm("" ::: "memory"); // or the compiler hoists every broadcast, and spills them all
        }
    }
}

// With one token, Q8_0 takes so few instructions for each byte that a core's own prefetcher stays
// ahead, if it has several streams to follow. On an EPYC that is a third faster than asking for
// one. The parts of a stretch take turns. Their sums are then scaled in order, as with more tokens.
template <class Reader>
[[gnu::noinline]] void add_streams(const typename Reader::Block *blocks, const Activations &in,
                                   StripSums *sums) {
    constexpr uint32_t kStreams = 3;
    constexpr uint32_t kStretchGroups = 64; // whose sums take 8 KiB
    constexpr uint32_t kStartingLines = 8;  // more gain nothing
    constexpr int kStripTiles = kStripRows / kLanes;
    const auto activations_of = [&](uint32_t group) -> const ActivationGroup & {
        return in.chunks[group / kChunkGroups * in.chunk_stride].groups[group % kChunkGroups];
    };
    for (uint32_t first = 0; first < in.columns / kGroupColumns; first += kStretchGroups) {
        const uint32_t count = std::min(kStretchGroups, in.columns / kGroupColumns - first);
        const uint32_t length = (count + kStreams - 1) / kStreams;
        Ints totals[kStretchGroups][kStripTiles];
        for (uint32_t turn = 0; turn < length; ++turn) {
            for (uint32_t group = turn; group < count; group += length) {
                const Reader reader(blocks, first + group);
                const ActivationGroup &activations = activations_of(first + group);
                Dot<Reader::kBits> dots[kStripTiles];
                unrolled<kGroupSteps * kStripTiles>([&](auto i) BP_INLINE {
                    constexpr int kStep = i / kStripTiles;
                    dots[i % kStripTiles].add(
                        reader.template quants<kStep>(i % kStripTiles * kLanes),
                        splat_step(activations, kStep));
                });
                unrolled<kStripTiles>([&](auto tile)
                                          BP_INLINE { totals[group][tile] = dots[tile].total(); });
            }
        }

        // Memory would idle while these are scaled, so this starts the streams of the next stretch.
        for (uint32_t line = 0; line < kStartingLines; ++line) {
            for (uint32_t stream = 0; stream < kStreams; ++stream) {
                prefetch(blocks + first + count + stream * length, line * kCacheLine);
            }
        }
        Floats own[kStripTiles];
        std::memcpy(own, sums, sizeof own);
        for (uint32_t group = 0; group < count; ++group) {
            unrolled<kStripTiles>([&](auto tile) BP_INLINE {
                own[tile] =
                    add_scaled(Reader(blocks, first + group), 0, tile * kLanes, totals[group][tile],
                               activations_of(first + group), own[tile]);
            });
        }
        std::memcpy(sums, own, sizeof own);
    }
}

// A chunk of weights, unpacked once for many tokens.
template <class Reader>
struct Panel {
    static constexpr int kMaxTokens = Dot<Reader::kBits>::kPrefillTokens;

    BP_INLINE void set_weights(const Reader &reader, uint32_t group, uint32_t row) {
        expand(reader, row, groups[group]);
    }

    template <int Tokens>
    void add(const ActivationChunk *tokens, uint32_t group_count, StripSums *sums) const {
        add_chunk<PanelReaderOf<Reader>, Tokens>(groups, group_count, tokens, sums);
    }

    PanelGroup groups[kChunkGroups];
};

template <class Reader, class AnyPanel>
void add_chunk_by_panel(const typename Reader::Block *blocks, uint32_t group_count,
                        const ActivationChunk *tokens, uint32_t token_count, StripSums *sums) {
    AnyPanel panel;
    for (uint32_t group = 0; group < group_count; ++group) {
        for (uint32_t row = 0; row < kStripRows; row += kLanes) {
            panel.set_weights(Reader(blocks, group), group, row);
        }
    }

    // Meanwhile the next chunk comes in from memory, a part in each pass.
    constexpr int kPassTokens = AnyPanel::kMaxTokens;
    const size_t chunk_bytes = group_count / Reader::kBlockGroups * sizeof *blocks;
    const size_t pass_bytes = chunk_bytes * kPassTokens / token_count;
    size_t requested = 0;
    for_passes<kPassTokens>(token_count, [&](uint32_t token, auto count) BP_INLINE {
        const size_t until = std::min(requested + pass_bytes, chunk_bytes);
        for (; requested < until; requested += kCacheLine) {
            prefetch(blocks, chunk_bytes + requested);
        }
        panel.template add<count>(tokens + token, group_count, sums + token);
    });
}

template <class Reader, class AnyPanel = Panel<Reader>, ptrdiff_t LoneDistance = kPrefetchDistance>
void multiply(const std::byte *strip, const Activations &in, StripSums *sums) {
    const auto *blocks = reinterpret_cast<const typename Reader::Block *>(strip);
    const ActivationChunk *tokens = in.chunks;
    for (uint32_t column = 0; column < in.columns; column += kChunkColumns) {
        const uint32_t group_count = std::min(kChunkGroups, (in.columns - column) / kGroupColumns);
        if (in.tokens >= kPanelTokens) {
            add_chunk_by_panel<Reader, AnyPanel>(blocks, group_count, tokens, in.tokens, sums);
        } else {
            for_passes<kFewTokens>(in.tokens, [&](uint32_t token, auto count) {
                constexpr ptrdiff_t kDistance = count == 1 ? LoneDistance : kPrefetchDistance;
                add_chunk<Reader, count, kDistance>(blocks, group_count, tokens + token,
                                                    sums + token);
            });
        }
        blocks += group_count / Reader::kBlockGroups;
        tokens += in.chunk_stride;
    }
}

template <class Reader>
void decode_row(const std::byte *strip, uint32_t row, uint32_t columns, float *out) {
    using Quant = std::conditional_t<Dot<Reader::kBits>::kSignedQuants, int8_t, uint8_t>;
    const auto *blocks = reinterpret_cast<const typename Reader::Block *>(strip);
    PanelGroup panel{};
    for (uint32_t group = 0; group < columns / kGroupColumns; ++group) {
        expand(Reader(blocks, group), row - row % kLanes, panel);
        for (uint32_t i = 0; i < kGroupColumns; ++i) {
            const auto quant = static_cast<Quant>(panel.steps[i / 4].words[row] >> i % 4 * 8);
            const int centred = quant - centre_of(Reader::kBits) - Reader::kZero;
            const uint32_t part = i * Reader::kParts / kGroupColumns;
            *out++ =
                panel.scales[part][row] * static_cast<float>(centred) + panel.offsets[part][row];
        }
    }
}

#ifdef BP_HAS_KERNELS_FOR_AMD
// One token measures a tenth faster with this than with a page, and four tokens slower.
constexpr ptrdiff_t kLoneDistanceOnAmd = 1536;

template <class Reader>
void multiply_on_amd(const std::byte *strip, const Activations &in, StripSums *sums) {
    if constexpr (Reader::kFormat.bits == 8 && Reader::kBlockGroups == 1) {
        if (in.tokens == 1) {
            add_streams<Reader>(reinterpret_cast<const typename Reader::Block *>(strip), in, sums);
            return;
        }
    }
    using AnyPanel = std::conditional_t<Reader::kBits == 8, HalvedProducts, Panel<Reader>>;
    multiply<Reader, AnyPanel, kLoneDistanceOnAmd>(strip, in, sums);
}
#endif

template <class Reader>
MatrixKernels kernels_for() {
#ifdef BP_HAS_KERNELS_FOR_AMD
    if (__builtin_cpu_is("amd")) {
        return {multiply_on_amd<Reader>, decode_row<Reader>};
    }
#endif
    return {multiply<Reader>, decode_row<Reader>};
}

void quantize_group(const float *in, ActivationGroup &out) {
    Floats magnitudes{};
    for (uint32_t i = 0; i < kGroupColumns; i += kLanes) {
        magnitudes = maximum(magnitudes, maximum(load(in + i), -load(in + i)));
    }
    // The floor keeps the inverse finite. Quants stop at -127, which AVX2 must be able to negate.
    const float largest = std::max(highest_lane(magnitudes), 1e-30f);
    for (uint32_t i = 0; i < kGroupColumns; i += kLanes) {
        store(out.quants + i, round_to_ints(load(in + i) * splat(127 / largest)));
    }
    out.scale = largest / 127;
    for (size_t half = 0; half < 2; ++half) {
        out.half_sums[half] = out.scale * static_cast<float>(sum_of_16(out.quants + 16 * half));
        out.centring[half] = Dot<6>::centring(out.quants + 16 * half);
    }
    out.sum = out.half_sums[0] + out.half_sums[1];
}

} // namespace

void quantize(const float *row, uint32_t columns, ActivationChunk *out, size_t chunk_stride) {
    for (size_t group = 0; group < columns / kGroupColumns; ++group) {
        quantize_group(row + group * kGroupColumns,
                       out[group / kChunkGroups * chunk_stride].groups[group % kChunkGroups]);
    }
}

MatrixKernels quantized_matrix(bp_type type) {
    return formats::with_type(type, []<bp_type Type>() -> MatrixKernels {
        if constexpr (formats::is_quantized(Type) && formats::is_first(Type)) {
            return kernels_for<StripReader<Type>>();
        }
        return {};
    });
}

} // namespace backplane::cpu::BP_CPU_VARIANT
