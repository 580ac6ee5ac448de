// Kernels that work along one row.
#include <algorithm>
#include <cmath>

#include "functions.hpp"
#include "variant.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// Keeps the best `count` elements seen, in order, as BP_OP_TOP_K lays them out.
class BestList {
public:
    BestList(float *out, uint32_t count) : indices_(out), values_(out + count), count_(count) {}

    bool admits(float value) const { return size_ < count_ || value > values_[count_ - 1]; }

    void insert(uint32_t index, float value) {
        size_ = std::min(size_ + 1, count_);
        uint32_t place = size_ - 1;
        for (; place > 0 && value > values_[place - 1]; --place) {
            indices_[place] = indices_[place - 1];
            values_[place] = values_[place - 1];
        }
        indices_[place] = static_cast<float>(index);
        values_[place] = value;
    }

private:
    float *indices_;
    float *values_;
    uint32_t count_;
    uint32_t size_ = 0;
};

// Does the butterflies of a Hadamard transform of `size` that lie within one vector.
template <uint32_t Bit = 1>
BP_INLINE inline Floats butterflies(Floats x, uint32_t size) {
    if constexpr (Bit < kLanes) {
        if (Bit < size) {
            [&]<uint32_t... Lane>(std::integer_sequence<uint32_t, Lane...>) BP_INLINE {
                x = multiply_add(x, Floats{(Lane & Bit ? -1.0f : 1.0f)...},
                                 __builtin_shufflevector(x, x, (Lane ^ Bit)...));
            }(std::make_integer_sequence<uint32_t, kLanes>{});
            return butterflies<2 * Bit>(x, size);
        }
    }
    return x;
}

} // namespace

void finish_strip(const Epilogue &epilogue) {
    const Epilogue e = epilogue; // a copy, which the stores below cannot be thought to change
    for (size_t token = 0; token < e.tokens; ++token) {
        for_lanes(e.rows, [&](Lanes lanes) BP_INLINE {
            Floats x = load(e.sums[token].rows + lanes.first);
            x = e.gates ? x * activate(e.activation, load(e.gates[token].rows + lanes.first))
                        : activate(e.activation, x);
            if (e.residual) {
                x += lanes.read(e.residual + token * e.stride);
            }
            lanes.write(e.out + token * e.stride, x);
        });
    }
}

void normalize(const Norm &norm, const float *in, float *out) {
    const auto size = static_cast<float>(norm.size);
    float mean = 0;
    if (norm.centred) {
        Floats sums{};
        for_lanes(norm.size, [&](Lanes lanes) BP_INLINE { sums += lanes.read(in); });
        mean = sum_of_lanes(sums) / size;
    }

    Floats squares{};
    for_lanes(norm.size, [&](Lanes lanes) BP_INLINE {
        const Floats x = lanes.read(in, mean) - splat(mean);
        squares = multiply_add(x, x, squares);
    });
    const Floats inverse = splat(1 / std::sqrt(sum_of_lanes(squares) / size + norm.epsilon));

    for_lanes(norm.size, [&, gain = norm.gain, bias = norm.bias](Lanes lanes) BP_INLINE {
        const Floats y = (lanes.read(in) - splat(mean)) * inverse * lanes.read(gain);
        lanes.write(out, bias ? y + lanes.read(bias) : y);
    });
}

// Plain loops, which the compiler turns into the right shuffles for each instruction set.
void rotate(const Rotation &rotation, float scale, const float *__restrict in,
            float *__restrict out) {
    const size_t pair_count = rotation.pair_count;
    const float *cosines = rotation.cosines;
    const float *sines = rotation.sines;
    const auto turn = [&](size_t pair, size_t first, size_t second) BP_INLINE {
        out[first] = scale * (in[first] * cosines[pair] - in[second] * sines[pair]);
        out[second] = scale * (in[first] * sines[pair] + in[second] * cosines[pair]);
    };
    if (rotation.pairing == BP_ROPE_ADJACENT) {
        for (size_t pair = 0; pair < pair_count; ++pair) {
            turn(pair, 2 * pair, 2 * pair + 1);
        }
    } else {
        for (size_t pair = 0; pair < pair_count; ++pair) {
            turn(pair, pair, pair + pair_count);
        }
    }
}

void elementwise(const bp_node &node, const float *x0, const float *x1, float *out,
                 uint32_t width) {
    const bp_parameters parameters = node.parameters;
    for_lanes(width, [&, op = node.op](Lanes lanes) BP_INLINE {
        const Floats x = lanes.read(x0);
        switch (op) {
        case BP_OP_ADD:
            return lanes.write(out, x + lanes.read(x1));
        case BP_OP_MULTIPLY:
            return lanes.write(out, x * lanes.read(x1));
        case BP_OP_SCALE:
            return lanes.write(out, x * splat(parameters.scale.factor));
        case BP_OP_SOFT_CAP:
            return lanes.write(out, soft_cap(x, parameters.soft_cap.limit));
        case BP_OP_CLAMP:
            return lanes.write(out, minimum(splat(parameters.clamp.high),
                                            maximum(splat(parameters.clamp.low), x)));
        case BP_OP_SCALE_ROWS:
            return lanes.write(out, x * splat(*x1));
        case BP_OP_CLAMPED_GATED_ACTIVATION: {
            const Floats limit = splat(parameters.clamped.limit);
            const Floats gate = minimum(limit, x);
            const Floats up = minimum(limit, maximum(-limit, lanes.read(x1)));
            return lanes.write(out, gate * sigmoid(gate * splat(parameters.clamped.slope)) *
                                        (up + splat(1.0f)));
        }
        case BP_OP_GATED_ACTIVATION:
            return lanes.write(out, activate(parameters.activation.function, x) * lanes.read(x1));
        case BP_OP_ACTIVATION:
            return lanes.write(out, activate(parameters.activation.function, x));
        }
    });
}

void add_scaled(const float *in, float factor, float *out, uint32_t width) {
    for_lanes(width, [&](Lanes lanes) BP_INLINE {
        lanes.write(out, multiply_add(lanes.read(in), splat(factor), lanes.read(out)));
    });
}

void hadamard(const bp_node &node, const float *signs, const float *in, float *out,
              uint32_t width) {
    const uint32_t size = node.parameters.hadamard.size;
    const bool inverse = (node.flags & BP_HADAMARD_INVERSE) != 0;
    const Floats scale = splat(1 / std::sqrt(static_cast<float>(size)));
    for_lanes(width, [&](Lanes lanes) BP_INLINE {
        const Floats x = lanes.read(in) * scale;
        lanes.write(out, butterflies(signs && !inverse ? x * lanes.read(signs) : x, size));
    });
    for (size_t half = kLanes; half < size; half *= 2) {
        for (float *run = out; run != out + width; run += 2 * half) {
            for (size_t i = 0; i < half; i += kLanes) {
                const Floats low = load(run + i);
                const Floats high = load(run + half + i);
                store(run + i, low + high);
                store(run + half + i, low - high);
            }
        }
    }
    if (signs && inverse) {
        for_lanes(width, [&](Lanes lanes)
                             BP_INLINE { lanes.write(out, lanes.read(out) * lanes.read(signs)); });
    }
}

void top_k(const float *row, uint32_t width, uint32_t count, float *out) {
    // Few runs of a vocabulary hold a candidate, and one comparison dismisses each of the others.
    constexpr uint32_t kRun = 64;
    BestList best(out, count);
    for (uint32_t begin = 0; begin < width; begin += kRun) {
        const uint32_t end = std::min(begin + kRun, width);
        Floats highest = splat(-INFINITY);
        for_lanes(end - begin, [&](Lanes lanes) BP_INLINE {
            highest = maximum(lanes.read(row + begin, -INFINITY), highest);
        });
        if (best.admits(highest_lane(highest))) {
            for (uint32_t i = begin; i < end; ++i) {
                if (best.admits(row[i])) {
                    best.insert(i, row[i]);
                }
            }
        }
    }

    const float highest = out[count];
    Floats total{};
    for_lanes(width, [&](Lanes lanes) BP_INLINE {
        total += exponential(lanes.read(row, -INFINITY) - splat(highest));
    });
    out[2 * size_t{count}] = highest + std::log(sum_of_lanes(total));
}

} // namespace backplane::cpu::BP_CPU_VARIANT
