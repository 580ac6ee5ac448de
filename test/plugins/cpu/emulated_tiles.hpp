// kernels/tiles_amx.hpp in plain C++, after the description of each instruction in Intel's manual.
#pragma once

#include <bit>
#include <cstring>

#include "kernels.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

class Tiles {
public:
    template <int Tile>
    void load(const void *from, size_t stride) {
        for (size_t row = 0; row < kSide; ++row) {
            std::memcpy(words_[Tile][row], static_cast<const std::byte *>(from) + row * stride,
                        sizeof words_[Tile][row]);
        }
    }

    template <int Tile>
    void stream(const void *from, size_t stride) {
        load<Tile>(from, stride);
    }

    template <int Tile>
    void store(void *to, size_t stride) {
        for (size_t row = 0; row < kSide; ++row) {
            std::memcpy(static_cast<std::byte *>(to) + row * stride, words_[Tile][row],
                        sizeof words_[Tile][row]);
        }
    }

    template <int Sums, int Left, int Right>
    void add_product() {
        static_assert(Sums != Left && Sums != Right && Left != Right, "the processor would fault");
        for (size_t m = 0; m < kSide; ++m) {
            float lows[kSide] = {};
            float highs[kSide] = {};
            for (size_t k = 0; k < kSide; ++k) {
                const uint32_t left = words_[Left][m][k];
#pragma GCC unroll 1 // so that this is the loop that becomes a vector
                for (size_t n = 0; n < kSide; ++n) {
                    const uint32_t right = words_[Right][k][n];
                    lows[n] += flushed(left << 16) * flushed(right << 16);
                    highs[n] += flushed(left & 0xffff0000) * flushed(right & 0xffff0000);
                }
            }
            for (size_t n = 0; n < kSide; ++n) {
                uint32_t &sum = words_[Sums][m][n];
                sum = std::bit_cast<uint32_t>(flushed(sum) + (lows[n] + highs[n]));
            }
        }
    }

private:
    static constexpr size_t kSide = 16;

    // Tiles read denormal numbers as zero.
    static float flushed(uint32_t bits) {
        return std::bit_cast<float>((bits & 0x7f800000) != 0 ? bits : 0);
    }

    alignas(64) uint32_t words_[8][kSide][kSide] = {};
};

} // namespace backplane::cpu::BP_CPU_VARIANT
