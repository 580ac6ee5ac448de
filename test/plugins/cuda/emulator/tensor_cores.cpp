// The instructions on matrices, after the figures of their fragments in NVIDIA's PTX manual.
#include "backplane/decode.h"
#include "cuda_language.hpp"

namespace {

using emulator::exchange;
using emulator::Exchange;

uint32_t own_row() {
    return threadIdx.x % emulator::kLanes / 4;
}

uint32_t own_column() {
    return threadIdx.x % 4 * 2;
}

// Of the 8x8 matrix that the lanes have given as one of their words.
uint16_t element(const Exchange &given, int word, uint32_t row, uint32_t column) {
    return given.words[4 * row + column / 2][word] >> (column % 2 * 16);
}

void find_product(Exchange &given) {
    float right[16][8];
    for (uint32_t depth = 0; depth < 16; ++depth) {
        for (uint32_t column = 0; column < 8; ++column) {
            right[depth][column] = _cvtsh_ss(element(given, 4 + depth / 8, column, depth % 8));
        }
    }
    for (uint32_t row = 0; row < 16; ++row) {
        __m256 sums = _mm256_setzero_ps();
        for (uint32_t depth = 0; depth < 16; ++depth) {
            const float left =
                _cvtsh_ss(element(given, row / 8 + depth / 8 * 2, row % 8, depth % 8));
            sums = _mm256_fmadd_ps(_mm256_set1_ps(left), _mm256_loadu_ps(right[depth]), sums);
        }
        _mm256_storeu_ps(given.product[row], sums);
    }
    given.has_product = true;
}

} // namespace

void multiply_add(float (&sums)[4], uint4 left, uint32_t first, uint32_t second) {
    const uint32_t words[] = {left.x, left.y, left.z, left.w, first, second};
    Exchange &given = exchange(words, sizeof words);
    if (!given.has_product) {
        find_product(given);
    }
    for (int i = 0; i < 4; ++i) {
        sums[i] += given.product[own_row() + i / 2 * 8][own_column() + i % 2];
    }
}

// The first two bytes of every word make one product of f16, and the last two another.
void multiply_add_fp8(float (&sums)[4], uint4 left, uint32_t first, uint32_t second) {
    for (const int shift : {0, 16}) {
        const auto pair = [&](uint32_t word) {
            return std::bit_cast<uint32_t>(__floats2half2_rn(
                bp_e4m3_to_f32(word >> shift & 0xff), bp_e4m3_to_f32(word >> (shift + 8) & 0xff)));
        };
        multiply_add(sums, {pair(left.x), pair(left.y), pair(left.z), pair(left.w)}, pair(first),
                     pair(second));
    }
}

uint32_t to_fp8(uint32_t low, uint32_t high) {
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) {
        const auto bits = static_cast<uint16_t>((i < 2 ? low : high) >> i % 2 * 16);
        word |= uint32_t{bp_f32_to_e4m3(_cvtsh_ss(bits))} << 8 * i;
    }
    return word;
}

void multiply_add(int32_t (&sums)[4], uint4 left, uint32_t first, uint32_t second) {
    const uint32_t own[] = {left.x, left.y, left.z, left.w, first, second};
    const auto &words = emulator::exchange(own, sizeof own).words;
    const uint32_t lane = threadIdx.x % emulator::kLanes;
    for (uint32_t i = 0; i < 4; ++i) {
        const uint32_t column = lane % 4 * 2 + i % 2;
        for (uint32_t part = 0; part < 8; ++part) {
            const uint32_t weights = words[lane / 4 * 4 + part % 4][part / 4 * 2 + i / 2];
            const uint32_t inputs = words[4 * column + part % 4][4 + part / 4];
            for (uint32_t shift = 0; shift < 32; shift += 8) {
                sums[i] +=
                    static_cast<uint8_t>(weights >> shift) * static_cast<int8_t>(inputs >> shift);
            }
        }
    }
}

uint4 load_matrices(uint32_t row_address) {
    const Exchange &given = exchange(&row_address, sizeof row_address);
    const auto word = [&](int matrix) {
        return load_once(shared_memory + given.words[8 * matrix + own_row()][0] + 2 * own_column());
    };
    return {word(0), word(1), word(2), word(3)};
}

uint32_t transpose_matrix(uint32_t word) {
    const Exchange &given = exchange(&word, sizeof word);
    return element(given, 0, own_column(), own_row()) |
           uint32_t{element(given, 0, own_column() + 1, own_row())} << 16;
}
