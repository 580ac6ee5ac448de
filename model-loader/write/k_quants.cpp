// A block has groups, and each group a grid of levels. The search has two rounds:
// the best grid of each group alone, which sets the block's scales; then the best of the nearby
// grids that whole multiples of those scales can express.
#include "encode.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <tuple>
#include <utility>

#include "backplane/decode.h"

namespace backplane {
namespace {

// Level q stands for step * q - minimum.
struct Grid {
    float step = 0;
    float minimum = 0;
};

float inverse_of(Grid grid) {
    return std::isnormal(grid.step) ? 1 / grid.step : 0;
}

float root_mean_square(const float *values, int count) {
    float squares = 0;
    for (int i = 0; i < count; ++i) {
        squares += values[i] * values[i];
    }
    return std::sqrt(squares / static_cast<float>(count));
}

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
        const float typical = root_mean_square(x_, Length);
        for (int i = 0; i < Length; ++i) {
            // With 64 levels little is lost by favouring the largest more, and they tend to meet
            // the largest activations.
            w_[i] = Highest - Lowest < 63 ? typical + std::abs(x_[i]) : x_[i] * x_[i];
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

// Holds a group of IQ4_XS or IQ4_NL, whose levels are not evenly spaced. It works like Group.
class UnevenGroup {
public:
    explicit UnevenGroup(const float *values)
        : x_(values), typical_(root_mean_square(values, length)) {}

    // Returns the number of the level.
    int level(int i, Grid grid) const { return nearest(x_[i] * inverse_of(grid)); }

    double error(Grid grid) const {
        const auto [wqq, wqx] = sums_on(grid);
        return grid.step * (grid.step * wqq - 2 * wqx);
    }

    // The largest value is tried near either end of the levels.
    Grid search() const {
        const auto [least, most] = std::minmax_element(x_, x_ + length);
        const float largest = -*least > *most ? *least : *most;
        Best<Grid> best;
        for (const float end :
             {-127.f, -122.f, -132.f, -117.f, -138.f, -110.f, -104.f, 113.f, 108.f, 119.f}) {
            const auto [wqq, wqx] = sums_on({largest / end});
            const double step = wqq > 0 ? wqx / wqq : 0;
            best.offer({static_cast<float>(step)}, -step * wqx);
        }
        return best.candidate;
    }

private:
    static constexpr int length = 32;
    static constexpr std::array<int8_t, 16> levels = BP_IQ4_LEVELS;

    static int nearest(float position) {
        // The borders between levels are multiples of a half, so a table of halves is exact.
        static constexpr auto table = [] {
            std::array<uint8_t, 512> numbers{};
            for (int half = 0; half < 512; ++half) {
                for (size_t next = 1; next < levels.size(); ++next) {
                    numbers[half] += half - 256 >= levels[next - 1] + levels[next];
                }
            }
            return numbers;
        }();
        return table[static_cast<size_t>(std::clamp(2 * position + 256, 0.0f, 511.0f))];
    }

    std::pair<double, double> sums_on(Grid grid) const {
        double wqq = 0;
        double wqx = 0;
        for (int i = 0; i < length; ++i) {
            const double w = typical_ + std::abs(x_[i]);
            const double q = levels[level(i, grid)];
            wqq += w * q * q;
            wqx += w * q * x_[i];
        }
        return {wqq, wqx};
    }

    const float *x_;
    float typical_;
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

// Holds a block before its numbers are packed.
template <size_t Length>
struct Fit {
    static constexpr size_t group_count = 256 / Length;

    bp_f16 scale = 0;
    bp_f16 minimum_scale = 0;
    std::array<int, group_count> factors{};
    std::array<int, group_count> minimums{};
    std::array<int, 256> levels{};
};

template <size_t Length, int Highest>
Fit<Length> fit_with_minimums(std::span<const float, 256> values, int largest_multiple) {
    constexpr size_t count = Fit<Length>::group_count;
    const auto groups =
        groups_of<Group<Length, 0, Highest>, Length>(values, std::make_index_sequence<count>());
    std::array<Grid, count> ideal;
    std::ranges::transform(groups, ideal.begin(), [](const auto &group) { return group.search(); });

    const auto largest = static_cast<float>(largest_multiple);
    Fit<Length> fit{.scale = scale_for(std::ranges::max(ideal, {}, &Grid::step).step / largest),
                    .minimum_scale =
                        scale_for(std::ranges::max(ideal, {}, &Grid::minimum).minimum / largest)};
    const float scale = bp_f16_to_f32(fit.scale);
    const float minimum_scale = bp_f16_to_f32(fit.minimum_scale);
    const auto grid_of = [&](int factor, int minimum) {
        return Grid{scale * static_cast<float>(factor),
                    minimum_scale * static_cast<float>(minimum)};
    };

    for (size_t g = 0; g < count; ++g) {
        Best<std::pair<int, int>> best;
        for (const int factor : multiples_near(ideal[g].step, scale, 0, largest_multiple)) {
            for (const int minimum :
                 multiples_near(ideal[g].minimum, minimum_scale, 0, largest_multiple)) {
                best.offer({factor, minimum}, groups[g].error(grid_of(factor, minimum)));
            }
        }
        std::tie(fit.factors[g], fit.minimums[g]) = best.candidate;
        const Grid grid = grid_of(fit.factors[g], fit.minimums[g]);
        for (size_t i = 0; i < Length; ++i) {
            fit.levels[g * Length + i] = groups[g].level(i, grid);
        }
    }
    return fit;
}

// The factors are from `lowest` to -lowest - 1.
template <class GroupType, size_t Length>
Fit<Length> fit_with_signs(std::span<const float, 256> values, int lowest) {
    constexpr size_t count = Fit<Length>::group_count;
    const auto groups = groups_of<GroupType, Length>(values, std::make_index_sequence<count>());
    std::array<float, count> steps{};
    std::ranges::transform(groups, steps.begin(),
                           [](const auto &group) { return group.search().step; });

    const float widest = std::ranges::max(steps, {}, [](float step) { return std::abs(step); });
    Fit<Length> fit{.scale = scale_for(widest / static_cast<float>(lowest))};
    const float scale = bp_f16_to_f32(fit.scale);

    for (size_t g = 0; g < count; ++g) {
        Best<int> best;
        for (const int factor : multiples_near(steps[g], scale, lowest, -lowest - 1)) {
            best.offer(factor, groups[g].error({scale * static_cast<float>(factor)}));
        }
        fit.factors[g] = best.candidate;
        const Grid grid{scale * static_cast<float>(best.candidate)};
        for (size_t i = 0; i < Length; ++i) {
            fit.levels[g * Length + i] = groups[g].level(i, grid);
        }
    }
    return fit;
}

template <class Encoded, int Highest>
Encoded encode_with_minimums(std::span<const float, 256> values) {
    const auto fit = fit_with_minimums<32, Highest>(values, 63);
    Encoded block{.scale = fit.scale, .minimum_scale = fit.minimum_scale};
    for (int g = 0; g < 8; ++g) {
        pack_group(g, fit.factors[g], fit.minimums[g], block.groups);
        for (int i = 0; i < 32; ++i) {
            const int quant = fit.levels[32 * g + i];
            block.nibbles[g / 2 * 32 + i] |= (quant & 15) << (g % 2 * 4);
            if constexpr (Highest > 15) {
                block.fifth_bits[i] |= (quant >> 4) << g;
            }
        }
    }
    return block;
}

// Puts the low two bits of quant i where bp_pair_quant finds them.
void pack_pair(int i, int quant, uint8_t (&pairs)[2][32]) {
    pairs[i / 128][i % 32] |= (quant & 3) << (i % 128 / 32 * 2);
}

} // namespace

bp_block_q2_k encode_q2_k(std::span<const float, 256> values) {
    const auto fit = fit_with_minimums<16, 3>(values, 15);
    bp_block_q2_k block{.scale = fit.scale, .minimum_scale = fit.minimum_scale};
    for (int g = 0; g < 16; ++g) {
        block.groups[g] = fit.factors[g] | fit.minimums[g] << 4;
    }
    for (int i = 0; i < 256; ++i) {
        pack_pair(i, fit.levels[i], block.pairs);
    }
    return block;
}

bp_block_q3_k encode_q3_k(std::span<const float, 256> values) {
    const auto fit = fit_with_signs<Group<16, -4, 3>, 16>(values, -32);
    bp_block_q3_k block{.scale = fit.scale};
    for (int g = 0; g < 16; ++g) {
        const int factor = fit.factors[g] + 32;
        block.factors[g % 8] |= (factor & 15) << (g / 8 * 4);
        block.factors[8 + g % 4] |= (factor >> 4) << (g / 4 * 2);
    }
    for (int i = 0; i < 256; ++i) {
        const int quant = fit.levels[i] + 4;
        pack_pair(i, quant, block.pairs);
        block.third_bits[i % 32] |= (quant >> 2) << (i / 32);
    }
    return block;
}

bp_block_q4_k encode_q4_k(std::span<const float, 256> values) {
    return encode_with_minimums<bp_block_q4_k, 15>(values);
}

bp_block_q5_k encode_q5_k(std::span<const float, 256> values) {
    return encode_with_minimums<bp_block_q5_k, 31>(values);
}

bp_block_q6_k encode_q6_k(std::span<const float, 256> values) {
    const auto fit = fit_with_signs<Group<16, -32, 31>, 16>(values, -128);
    bp_block_q6_k block{.scale = fit.scale};
    std::ranges::copy(fit.factors, block.factors);
    for (int i = 0; i < 256; ++i) {
        const int quant = fit.levels[i] + 32;
        block.nibbles[i / 128][i % 64] |= (quant & 15) << (i % 128 / 64 * 4);
        pack_pair(i, quant >> 4, block.top_bits);
    }
    return block;
}

bp_block_iq4_xs encode_iq4_xs(std::span<const float, 256> values) {
    const auto fit = fit_with_signs<UnevenGroup, 32>(values, -32);
    bp_block_iq4_xs block{.scale = fit.scale};
    for (int g = 0; g < 8; ++g) {
        const int factor = fit.factors[g] + 32;
        block.factor_nibbles[g / 2] |= (factor & 15) << (g % 2 * 4);
        block.factor_tops |= (factor >> 4) << (g * 2);
        for (int i = 0; i < 32; ++i) {
            block.nibbles[g][i % 16] |= fit.levels[32 * g + i] << (i / 16 * 4);
        }
    }
    return block;
}

bp_block_iq4_nl encode_iq4_nl(std::span<const float, 32> values) {
    const UnevenGroup group(values.data());
    bp_block_iq4_nl block{.scale = scale_for(group.search().step)};
    const Grid grid{bp_f16_to_f32(block.scale)};
    for (int i = 0; i < 32; ++i) {
        block.nibbles[i % 16] |= group.level(i, grid) << (i / 16 * 4);
    }
    return block;
}

} // namespace backplane
