// How the rows of a matrix of floats turn into vectors. They lie as the file has them: as plain
// numbers, or as blocks of 8-bit floats with a scale.
#pragma once

#include "simd.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

template <bp_type Type>
class FloatRow {
public:
    static constexpr uint32_t kLength = format_of(Type).length;

    // Returns the bytes of so many columns, which are whole blocks unless it is only for a hint.
    static constexpr size_t bytes_of(size_t columns) {
        return columns * sizeof(formats::Block<Type>) / kLength;
    }

    FloatRow(const std::byte *rows, uint32_t columns, size_t row)
        : start_(rows + bytes_of(columns) * row), columns_(columns) {}

    const std::byte *start() const { return start_; }

    BP_INLINE Floats at(size_t column) const {
        if constexpr (kLength == 1) {
            return load_finite(elements() + column);
        } else {
            return unscaled(column / kLength, column % kLength) * scale(column / kLength);
        }
    }

    // In a type with blocks, a weight is the product of these two.
    BP_INLINE Floats unscaled(size_t block, size_t column) const {
        const std::byte *quants = start_ + bytes_of(block * kLength) + sizeof(float);
        return load_256ths(reinterpret_cast<const E4m3 *>(quants) + column);
    }

    BP_INLINE Floats scale(size_t block) const {
        float number = 0;
        std::memcpy(&number, start_ + bytes_of(block * kLength), sizeof number);
        return splat(256 * number);
    }

    // Works like `at`, with zeros past the end of the row. Blocks end where a group does.
    BP_INLINE Floats padded(uint32_t column) const {
        if constexpr (kLength == 1) {
            return load_padded(elements(), column, columns_);
        } else {
            return at(column);
        }
    }

private:
    using Element = std::conditional_t<
        Type == BP_TYPE_F32, float,
        std::conditional_t<Type == BP_TYPE_F16, Half,
                           std::conditional_t<Type == BP_TYPE_BF16, Bf16, E4m3>>>;

    const Element *elements() const { return reinterpret_cast<const Element *>(start_); }

    const std::byte *start_;
    uint32_t columns_;
};

} // namespace backplane::cpu::BP_CPU_VARIANT
