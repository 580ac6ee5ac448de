// Matmuls of 8-bit activations and strips of the families kLinear and kLevels.
//
// One token and a few tokens unpack the weights in registers as they stream from memory. More go
// through a panel.
#include <algorithm>

#include "integer_products.hpp"
#include "variant.hpp"

// AVX2 has two more kernels for 8-bit quants, and a shorter look ahead. They are faster on an EPYC
// and slower on a Xeon, and give the same results.
#if BP_CPU_LANES == 8 && !defined(BP_CPU_VNNI)
#include "halved_products_avx2.hpp"
#define BP_HAS_KERNELS_FOR_AMD
#endif

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// Tokens that share one unpacking in registers. Each count is a kernel to compile, so the types
// that seldom serve batches have one only.
constexpr int few_tokens(bp_type type) {
    const Format format = format_of(type);
    const bool is_rare = format.has_tiny_factors() || (format.bits <= 2 && !format.has_factors()) ||
                         type == BP_TYPE_INT4_32;
    return is_rare ? 1 : std::min(4, Dot<4>::kPrefillTokens);
}

// Beyond two passes, a panel repays its stores.
template <class Reader>
constexpr uint32_t kPanelTokens = 2 * few_tokens(Reader::kType) + 1;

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

template <class Reader, ptrdiff_t LoneDistance = kPrefetchDistance>
void multiply(const std::byte *strip, const Activations &in, StripSums *sums) {
    if (in.tokens >= kPanelTokens<Reader>) {
        multiply_by_panel(Reader::kType, kPanelSource<Reader>, strip, in, sums);
        return;
    }
    const auto *blocks = reinterpret_cast<const typename Reader::Block *>(strip);
    const ActivationChunk *tokens = in.chunks;
    for (uint32_t column = 0; column < in.columns; column += kChunkColumns) {
        const uint32_t group_count = std::min(kChunkGroups, (in.columns - column) / kGroupColumns);
        for_passes<few_tokens(Reader::kType)>(in.tokens, [&](uint32_t token, auto count) {
            constexpr ptrdiff_t kDistance = count == 1 ? LoneDistance : kPrefetchDistance;
            add_chunk<Reader, count, kDistance>(blocks, group_count, tokens + token, sums + token);
        });
        blocks += group_count / Reader::kBlockGroups;
        tokens += in.chunk_stride;
    }
}

#ifdef BP_HAS_KERNELS_FOR_AMD
// One token measures a tenth faster with this than with a page, and four tokens slower.
constexpr ptrdiff_t kLoneDistanceOnAmd = 1536;

void multiply_by_halves(PanelSource<HalvedProducts> source, const std::byte *strip,
                        const Activations &in, StripSums *sums) {
    for_panels<HalvedProducts::kMaxTokens>(source, strip, in, sums,
                                           [](const HalvedProducts &panel, auto count, auto... rest)
                                               BP_INLINE { panel.add<count>(rest...); });
}

template <class Reader>
void multiply_on_amd(const std::byte *strip, const Activations &in, StripSums *sums) {
    if constexpr (Reader::kFormat.bits == 8 && Reader::kBlockGroups == 1) {
        if (in.tokens == 1) {
            add_streams<Reader>(reinterpret_cast<const typename Reader::Block *>(strip), in, sums);
            return;
        }
    }
    if constexpr (Reader::kBits == 8) {
        if (in.tokens >= kPanelTokens<Reader>) {
            multiply_by_halves(kPanelSource<Reader, HalvedProducts>, strip, in, sums);
            return;
        }
    }
    multiply<Reader, kLoneDistanceOnAmd>(strip, in, sums);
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
        constexpr Family kFamily = format_of(Type).family;
        if constexpr (kFamily == Family::kLinear || kFamily == Family::kLevels) {
            return kernels_for<StripReader<Type>>();
        }
        return {};
    });
}

} // namespace backplane::cpu::BP_CPU_VARIANT
