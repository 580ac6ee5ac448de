// Products of unpacked quants and 8-bit activations, which the matmuls of all families share.
#pragma once

#include "readers.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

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
    const float of_part = Reader::kParts == 1 ? activations.sum : activations.half_sums[part];
    Floats product = to_floats(dot) * splat(activations.scale);
    if constexpr (Reader::kZero != 0) {
        product = multiply_add(to_floats(dot), splat(activations.scale),
                               splat(of_part) * splat(-Reader::kZero));
    }
    if constexpr (Reader::kHasOffset) {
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

// A chunk of weights, unpacked once for many tokens.
struct Panel {
    template <class Reader>
    BP_INLINE void set_weights(const Reader &reader, uint32_t group, uint32_t row) {
        expand(reader, row, groups[group]);
    }

    PanelGroup groups[kChunkGroups];
};

// All that the kernels of a panel need of a type, so that types which unpack alike share them.
template <class AnyPanel>
struct PanelSource {
    void (*unpack)(const std::byte *blocks, uint32_t group_count, AnyPanel &panel);
    size_t group_bytes;
};

template <class Reader, class AnyPanel>
void unpack_chunk(const std::byte *blocks, uint32_t group_count, AnyPanel &__restrict panel) {
    Reader::for_tiles(reinterpret_cast<const typename Reader::Block *>(blocks), group_count,
                      [&](const Reader &tile, uint32_t group, uint32_t row)
                          BP_INLINE { panel.set_weights(tile, group, row); });
}

template <class Reader, class AnyPanel = Panel>
constexpr PanelSource<AnyPanel> kPanelSource{unpack_chunk<Reader, AnyPanel>,
                                             kStreamedBytes<Reader>};

// Calls add(panel, count, tokens, group_count, sums) for each chunk and each few tokens.
template <int PassTokens, class AnyPanel, class Add>
BP_INLINE inline void for_panels(PanelSource<AnyPanel> source, const std::byte *blocks,
                                 const Activations &in, StripSums *sums, Add add) {
    const ActivationChunk *tokens = in.chunks;
    for (uint32_t column = 0; column < in.columns; column += kChunkColumns) {
        const uint32_t group_count = std::min(kChunkGroups, (in.columns - column) / kGroupColumns);
        AnyPanel panel;
        source.unpack(blocks, group_count, panel);

        // Meanwhile the next chunk comes in from memory, a part in each pass.
        const size_t chunk_bytes = group_count * source.group_bytes;
        const size_t pass_bytes = chunk_bytes * PassTokens / in.tokens;
        size_t requested = 0;
        for_passes<PassTokens>(in.tokens, [&](uint32_t token, auto count) BP_INLINE {
            const size_t until = std::min(requested + pass_bytes, chunk_bytes);
            for (; requested < until; requested += kCacheLine) {
                prefetch(blocks, chunk_bytes + requested);
            }
            add(panel, count, tokens + token, group_count, sums + token);
        });
        blocks += chunk_bytes;
        tokens += in.chunk_stride;
    }
}

// These two are in panel_matmul.cpp.
void multiply_by_panel(bp_type type, PanelSource<Panel> source, const std::byte *strip,
                       const Activations &in, StripSums *sums);
void decode_by_panel(bp_type type, PanelSource<Panel> source, const std::byte *strip, uint32_t row,
                     uint32_t columns, float *out);

template <class Reader>
void decode_row(const std::byte *strip, uint32_t row, uint32_t columns, float *out) {
    decode_by_panel(Reader::kType, kPanelSource<Reader>, strip, row, columns, out);
}

} // namespace backplane::cpu::BP_CPU_VARIANT
