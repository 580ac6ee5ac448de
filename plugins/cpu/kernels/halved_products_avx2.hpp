// Prefill with 8-bit quants on AVX2, where the multipliers are the limit: such a product takes two
// multiplications and a change of sign (see Dot).
//
// Winograd's identity needs one. For weights v and w and activations a and b, as 16-bit integers,
//
//     v * a + w * b = (v + b) * (w + a) - v * w - a * b
//
// and the last two terms belong to the row alone and to the token alone.
#pragma once

#include "readers.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

class HalvedProducts {
public:
    static constexpr int kMaxTokens = 4;

    template <class Reader>
    BP_INLINE void set_weights(const Reader &reader, uint32_t group, uint32_t row) {
        static_assert(Reader::kParts == 1 && Reader::kZero == 0 && !Reader::kHasOffset);
        Weights &weights = weights_[group][row / kLanes];
        Ints products{};
        unrolled<kGroupSteps>([&](auto step) BP_INLINE {
            const Pairs pairs = weights.steps[step] = widen(reader.template quants<step>(row));
            products = _mm256_add_epi32(products, _mm256_madd_epi16(pairs.even, pairs.odd));
        });
        weights.products = products;
        weights.scales = reader.scale(0, row);
    }

    template <int Tokens>
    [[gnu::noinline]] void add(const ActivationChunk *tokens, uint32_t group_count,
                               StripSums *__restrict sums) const {
        Token widened[Tokens];
        for (int token = 0; token < Tokens; ++token) {
            widened[token].set(tokens[token], group_count);
        }
#pragma GCC unroll 1
        for (uint32_t group = 0; group < group_count; ++group) {
#pragma GCC unroll 1
            for (uint32_t tile = 0; tile < kStripRows / kLanes; tile += kTiles) {
                add_tiles(widened, tokens, group, tile, sums);
                asm("" ::: "memory"); // or the compiler hoists every broadcast, and spills them all
            }
        }
    }

private:
    // That share each broadcast of activations.
    static constexpr int kTiles = 2;

    // The four bytes of each lane, as two pairs of 16 bits.
    struct Pairs {
        Ints even;
        Ints odd;
    };

    static BP_INLINE Pairs widen(Ints bytes) {
        return {_mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 8), _mm256_srai_epi16(bytes, 8)};
    }

    // One group of one tile. Like Token, it was half as fast on an EPYC when not aligned to a line.
    struct alignas(kCacheLine) Weights {
        Pairs steps[kGroupSteps];
        Ints products;
        Floats scales;
    };

    // One chunk. Here a lane is a step.
    struct alignas(kCacheLine) Token {
        alignas(Ints) uint32_t even[kChunkGroups][kGroupSteps];
        alignas(Ints) uint32_t odd[kChunkGroups][kGroupSteps];
        alignas(Ints) uint32_t negated_products[kChunkGroups];

        BP_INLINE void set(const ActivationChunk &chunk, uint32_t group_count) {
            Floats by_step[kLanes];
            unrolled<kChunkGroups>([&](uint32_t group) BP_INLINE {
                const int8_t *quants = chunk.groups[group < group_count ? group : 0].quants;
                const Pairs pairs =
                    widen(_mm256_loadu_si256(reinterpret_cast<const Ints *>(quants)));
                store_words(even[group], pairs.even);
                store_words(odd[group], pairs.odd);
                by_step[group] = _mm256_castsi256_ps(_mm256_madd_epi16(pairs.even, pairs.odd));
            });
            transpose(by_step);
            Ints sums{};
            for (const Floats step : by_step) {
                sums = _mm256_sub_epi32(sums, _mm256_castps_si256(step));
            }
            store_words(negated_products, sums);
        }
    };

    template <int Tokens>
    BP_INLINE void add_tiles(const Token (&widened)[Tokens], const ActivationChunk *tokens,
                             size_t group, size_t first_tile, StripSums *__restrict sums) const {
        const Weights *weights = weights_[group] + first_tile;
        Ints dots[Tokens][kTiles];
        const auto for_dots = [&](auto body) BP_INLINE {
            unrolled<Tokens * kTiles>([&](auto i) BP_INLINE {
                body(i / kTiles, i % kTiles, dots[i / kTiles][i % kTiles]);
            });
        };
        for_dots([&](int token, int tile, Ints &dot) BP_INLINE {
            dot = _mm256_sub_epi32(splat_word(widened[token].negated_products[group]),
                                   weights[tile].products);
        });
        unrolled<kGroupSteps>([&](auto step) BP_INLINE {
            for_dots([&](int token, int tile, Ints &dot) BP_INLINE {
                const Pairs &own = weights[tile].steps[step];
                const Ints first =
                    _mm256_add_epi16(own.even, splat_word(widened[token].odd[group][step]));
                const Ints second =
                    _mm256_add_epi16(own.odd, splat_word(widened[token].even[group][step]));
                dot = pinned(_mm256_add_epi32(dot, _mm256_madd_epi16(first, second)));
            });
        });
        for_dots([&](int token, int tile, Ints dot) BP_INLINE {
            float *sum = sums[token].rows + (first_tile + tile) * kLanes;
            const Floats product = to_floats(dot) * splat(tokens[token].groups[group].scale);
            store(sum, multiply_add(weights[tile].scales, product, load(sum)));
        });
    }

    Weights weights_[kChunkGroups][kStripRows / kLanes];
};

} // namespace backplane::cpu::BP_CPU_VARIANT
