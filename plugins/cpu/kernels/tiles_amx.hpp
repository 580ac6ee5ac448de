// The eight tile registers of AMX, each as 16 rows of 64 bytes.
//
// In assembly, since GCC 12's intrinsics do not declare all the memory that they read, and the
// optimizer then drops the stores that fill it.
#pragma once

#include "kernels.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

// The calling thread has the tiles for as long as this lives. Without them it is cheaper to switch
// out, and its core can sleep deeply.
class Tiles {
public:
    Tiles() { asm volatile("ldtilecfg %0" : : "m"(kConfiguration)); }
    ~Tiles() { asm volatile("tilerelease"); }
    Tiles(const Tiles &) = delete;
    Tiles &operator=(const Tiles &) = delete;

    template <int Tile>
    void load(const void *from, size_t stride) {
        asm volatile("tileloadd (%0,%1), %%tmm%c2"
                     :
                     : "r"(from), "r"(stride), "n"(Tile)
                     : "memory");
    }

    // For what is read once, and should not push the rest out of the L1 cache.
    template <int Tile>
    void stream(const void *from, size_t stride) {
        asm volatile("tileloaddt1 (%0,%1), %%tmm%c2"
                     :
                     : "r"(from), "r"(stride), "n"(Tile)
                     : "memory");
    }

    template <int Tile>
    void store(void *to, size_t stride) {
        asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "n"(Tile) : "memory");
    }

    // Sums[m][n] += Left[m][k] . Right[k][n], of which the factors are pairs of BF16.
    template <int Sums, int Left, int Right>
    void add_product() {
        asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(Sums), "n"(Left), "n"(Right));
    }

private:
    struct alignas(64) Configuration {
        uint8_t palette;
        uint8_t start_row;
        uint8_t reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    };
    static_assert(sizeof(Configuration) == 64);

    static constexpr Configuration kConfiguration{.palette = 1,
                                                  .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                                  .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
};

} // namespace backplane::cpu::BP_CPU_VARIANT
