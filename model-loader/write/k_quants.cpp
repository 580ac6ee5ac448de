// A block has groups, and each group a grid of evenly spaced levels. The search has two rounds:
// the best grid of each group alone, which sets the block's scales; then the best of the nearby
// grids that whole multiples of those scales can express.
#include "encode.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "backplane/decode.h"

namespace backplane {
namespace {

// Level q stands for step * q - minimum.
struct Grid {
    float step = 0;
    float minimum = 0;
};

// Keeps the candidate with the least error, and the first of equals.
template <class Candidate>
struct Best {
    Candidate candidate{};
    double error = std::numeric_limits<double>::infinity();

    void offer(const Candidate &other, double other_error) {
        if (other_error < error) {
            *this = {other, other_error};
        }
    }
};

// Holds the values x of one group, with levels q from Lowest to Highest. Errors are squared, and
// weighted by w: large weights of a model matter more than small ones.
template <int Length, int Lowest, int Highest>
class Group {
public:
    explicit Group(const float *values) : x_(values) {
        float squares = 0;
        for (int i = 0; i < Length; ++i) {
            squares += x_[i] * x_[i];
        }
        const float typical = std::sqrt(squares / Length);
        for (int i = 0; i < Length; ++i) {
            // With 64 levels little is lost by favouring the largest more, and they tend to meet
            // the largest activations.
            w_[i] = has_minimum ? typical + std::abs(x_[i]) : x_[i] * x_[i];
            sum_w_ += w_[i];
            sum_wx_ += w_[i] * x_[i];
        }
    }

    int level(int i, Grid grid) const { return level_of(x_[i], grid.minimum, inverse_of(grid)); }

    // Less a constant, which is the same for every grid.
    double error(Grid grid) const { return error(grid, sums_on(grid)); }

    // Tries grids a little finer and coarser than the one that just holds all values.
    Grid search() const {
        const auto [least, most] = std::minmax_element(x_, x_ + Length);
        Best<Grid> best;
        for (const float spare : {0.0f, -0.25f, 0.25f, -0.5f, 0.5f, -0.75f, 0.75f, -1.0f, 1.0f}) {
            if constexpr (has_minimum) {
                const float minimum = std::max(-*least, 0.0f);
                const float step = (*most + minimum) / (Highest + spare);
                try_from({step, minimum}, best);
                try_from({step, minimum - spare * step}, best); // anchored at the other end
            } else {
                try_from({(-*least > *most ? *least : *most) / (Lowest + spare)}, best);
            }
        }
        try_from(best.candidate, best);
        return best.candidate;
    }

private:
    static constexpr bool has_minimum = Lowest == 0;

    struct Sums {
        double wq;
        double wqq;
        double wqx;
    };

    static float inverse_of(Grid grid) { return std::isnormal(grid.step) ? 1 / grid.step : 0; }

    static int level_of(float value, float minimum, float inverse) {
        // Counted from the lowest level, where truncation rounds down.
        float position = (value + minimum) * inverse + (0.5f - Lowest);
        position = position > 0 ? position : 0;
        position = position < Highest - Lowest ? position : Highest - Lowest;
        return static_cast<int>(position) + Lowest;
    }

    Sums sums_on(Grid grid) const {
        const float inverse = inverse_of(grid);
        float wq = 0;
        float wqq = 0;
        float wqx = 0;
#pragma omp simd reduction(+ : wq, wqq, wqx)
        for (int i = 0; i < Length; ++i) {
            const auto q = static_cast<float>(level_of(x_[i], grid.minimum, inverse));
            wq += w_[i] * q;
            wqq += w_[i] * q * q;
            wqx += w_[i] * q * x_[i];
        }
        return {wq, wqq, wqx};
    }

    double error(Grid grid, const Sums &sums) const {
        const double step = grid.step;
        const double minimum = grid.minimum;
        return step * (step * sums.wqq - 2 * (sums.wqx + minimum * sums.wq)) +
               minimum * (minimum * sum_w_ + 2 * sum_wx_);
    }

    // Gives each value its level on `start`, then fits a grid to those levels by least squares.
    void try_from(Grid start, Best<Grid> &best) const {
        const Sums sums = sums_on(start);
        Grid fitted = start;
        const double spread = sum_w_ * sums.wqq - sums.wq * sums.wq;
        if (has_minimum && spread > 1e-4 * sum_w_ * sums.wqq) {
            const double step = (sum_w_ * sums.wqx - sums.wq * sum_wx_) / spread;
            fitted = {static_cast<float>(step),
                      static_cast<float>((step * sums.wq - sum_wx_) / sum_w_)};
        }
        if (!has_minimum || fitted.minimum < 0) { // which a block cannot hold
            fitted = {sums.wqq > 0 ? static_cast<float>(sums.wqx / sums.wqq) : 0};
        }
        best.offer(fitted, error(fitted, sums));
    }

    const float *x_;
    std::array<float, Length> w_;
    double sum_w_ = 0;
    double sum_wx_ = 0;
};

// Rounds away from zero, so that a scale too small for f16's full precision still reaches.
bp_f16 scale_for(float wanted) {
    const bp_f16 nearest = bp_f32_to_f16(wanted);
    return std::abs(bp_f16_to_f32(nearest)) < std::abs(wanted) ? nearest + 1 : nearest;
}

// Returns the multiple of `scale` that is nearest to `wanted`, and its neighbours.
std::array<int, 3> multiples_near(float wanted, float scale, int lowest, int highest) {
    const auto nearest = static_cast<int>(scale == 0 ? 0 : std::lround(wanted / scale));
    return {std::clamp(nearest, lowest, highest), std::clamp(nearest - 1, lowest, highest),
            std::clamp(nearest + 1, lowest, highest)};
}

template <class GroupType, size_t Length, size_t... Index>
auto groups_of(std::span<const float, 256> values, std::index_sequence<Index...>) {
    return std::array{GroupType(&values[Index * Length])...};
}

// This is the inverse of bp_k_group.
void pack_group(int group, int factor, int minimum, uint8_t *groups) {
    if (group < 4) {
        groups[group] |= factor;
        groups[group + 4] |= minimum;
    } else {
        groups[group + 4] = (factor & 15) | (minimum & 15) << 4;
        groups[group - 4] |= factor >> 4 << 6;
        groups[group] |= minimum >> 4 << 6;
    }
}

template <class Encoded, int Highest>
Encoded encode_with_minimums(std::span<const float, 256> values) {
    constexpr int largest_multiple = 63;
    const auto groups = groups_of<Group<32, 0, Highest>, 32>(values, std::make_index_sequence<8>());
    std::array<Grid, 8> ideal;
    std::ranges::transform(groups, ideal.begin(), [](const auto &group) { return group.search(); });

    Encoded block{
        .scale = scale_for(std::ranges::max(ideal, {}, &Grid::step).step / largest_multiple),
        .minimum_scale =
            scale_for(std::ranges::max(ideal, {}, &Grid::minimum).minimum / largest_multiple)};
    const float scale = bp_f16_to_f32(block.scale);
    const float minimum_scale = bp_f16_to_f32(block.minimum_scale);
    const auto grid_of = [&](int factor, int minimum) {
        return Grid{scale * static_cast<float>(factor),
                    minimum_scale * static_cast<float>(minimum)};
    };

    for (int g = 0; g < 8; ++g) {
        Best<std::pair<int, int>> best;
        for (const int factor : multiples_near(ideal[g].step, scale, 0, largest_multiple)) {
            for (const int minimum :
                 multiples_near(ideal[g].minimum, minimum_scale, 0, largest_multiple)) {
                best.offer({factor, minimum}, groups[g].error(grid_of(factor, minimum)));
            }
        }
        const auto [factor, minimum] = best.candidate;
        pack_group(g, factor, minimum, block.groups);
        const Grid grid = grid_of(factor, minimum);
        for (int i = 0; i < 32; ++i) {
            const int quant = groups[g].level(i, grid);
            block.nibbles[g / 2 * 32 + i] |= (quant & 15) << (g % 2 * 4);
            if constexpr (Highest > 15) {
                block.fifth_bits[i] |= (quant >> 4) << g;
            }
        }
    }
    return block;
}

} // namespace

bp_block_q4_k encode_q4_k(std::span<const float, 256> values) {
    return encode_with_minimums<bp_block_q4_k, 15>(values);
}

bp_block_q5_k encode_q5_k(std::span<const float, 256> values) {
    return encode_with_minimums<bp_block_q5_k, 31>(values);
}

bp_block_q6_k encode_q6_k(std::span<const float, 256> values) {
    const auto groups = groups_of<Group<16, -32, 31>, 16>(values, std::make_index_sequence<16>());
    std::array<float, 16> steps{};
    std::ranges::transform(groups, steps.begin(),
                           [](const auto &group) { return group.search().step; });

    const float widest = std::ranges::max(steps, {}, [](float step) { return std::abs(step); });
    bp_block_q6_k block{.scale = scale_for(widest / -128)};
    const float scale = bp_f16_to_f32(block.scale);

    for (int g = 0; g < 16; ++g) {
        Best<int> best;
        for (const int factor : multiples_near(steps[g], scale, -128, 127)) {
            best.offer(factor, groups[g].error({scale * static_cast<float>(factor)}));
        }
        block.factors[g] = static_cast<int8_t>(best.candidate);
        const Grid grid{scale * static_cast<float>(best.candidate)};
        for (int i = 16 * g; i < 16 * (g + 1); ++i) {
            const int quant = groups[g].level(i % 16, grid) + 32;
            block.nibbles[i / 128][i % 64] |= (quant & 15) << (i % 128 / 64 * 4);
            block.top_bits[i / 128][i % 32] |= (quant >> 4) << (i % 128 / 32 * 2);
        }
    }
    return block;
}

} // namespace backplane
