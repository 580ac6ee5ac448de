// Products of F32, F16 and BF16 strips with activations that stay in f32.
#include "float_product.hpp"
#include "variant.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// 16 KiB of a strip as f32, half of the smallest L1 cache.
constexpr uint32_t kColumnsAtOnce = 128;

template <class Element>
void multiply(const std::byte *strip, const Activations &in, StripSums *sums) {
    alignas(kCacheLine) float widened[kColumnsAtOnce * kStripRows];
    const auto *weights = reinterpret_cast<const Element *>(strip);
    for (uint32_t column = 0; column < in.columns; column += kColumnsAtOnce) {
        add_product(FloatProduct<Element>{.left = in.floats + column,
                                          .left_stride = in.columns,
                                          .right = weights + size_t{column} * kStripRows,
                                          .out = reinterpret_cast<float *>(sums),
                                          .rows = in.tokens,
                                          .depth = std::min(kColumnsAtOnce, in.columns - column),
                                          .width = kStripRows,
                                          .prefetch_distance = kPrefetchDistance},
                    widened);
    }
}

template <class Element>
void decode_row(const std::byte *strip, uint32_t row, uint32_t columns, float *out) {
    const auto *tile = reinterpret_cast<const Element *>(strip) + (row - row % kLanes);
    for (size_t column = 0; column < columns; ++column) {
        out[column] = load(tile + column * kStripRows)[row % kLanes];
    }
}

template <class Element>
constexpr MatrixKernels kMatrix{multiply<Element>, decode_row<Element>};

} // namespace

MatrixKernels float_matrix(bp_type type) {
    switch (type) {
    case BP_TYPE_F32:
        return kMatrix<float>;
    case BP_TYPE_F16:
        return kMatrix<Half>;
    case BP_TYPE_BF16:
        return kMatrix<Brain>;
    default:
        return {};
    }
}

} // namespace backplane::cpu::BP_CPU_VARIANT
