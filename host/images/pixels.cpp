#include "pixels.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace backplane {
namespace {

constexpr size_t channels = 3;

// Weights are fixed-point numbers. A sum of bytes by them fits 32 bits, overshoot included.
constexpr int weight_bits = 22;
constexpr int32_t rounding_half = 1 << (weight_bits - 1);

double radius_of(Filter filter) {
    return filter == Filter::bilinear ? 1 : filter == Filter::bicubic ? 2 : 3;
}

double response(Filter filter, double distance) {
    const double x = std::abs(distance);
    const auto sinc = [](double t) {
        return t == 0 ? 1 : std::sin(std::numbers::pi * t) / (std::numbers::pi * t);
    };
    if (x >= radius_of(filter)) {
        return 0;
    }
    if (filter == Filter::bicubic) { // Catmull and Rom's
        return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((-0.5 * x + 2.5) * x - 4) * x + 2;
    }
    return filter == Filter::bilinear ? 1 - x : sinc(x) * sinc(x / 3);
}

// The source's pixels along one axis that make one pixel of the result.
struct Taps {
    size_t first = 0;
    std::vector<int32_t> weights;
};

std::vector<Taps> taps_for(uint32_t from, uint32_t to, Filter filter) {
    const double step = static_cast<double>(from) / to;
    const double stretch = std::max(step, 1.0);
    const double reach = radius_of(filter) * stretch;
    std::vector<Taps> all(to);
    std::vector<double> responses;
    for (uint32_t index = 0; index < to; ++index) {
        const double centre = (index + 0.5) * step;
        Taps &taps = all[index];
        taps.first = static_cast<size_t>(std::max(std::round(centre - reach), 0.0));
        const auto end = std::min<size_t>(std::lround(centre + reach), from);
        responses.clear();
        for (size_t source = taps.first; source < end; ++source) {
            responses.push_back(
                response(filter, (static_cast<double>(source) + 0.5 - centre) / stretch));
        }
        const double sum = std::accumulate(responses.begin(), responses.end(), 0.0);
        for (const double part : responses) {
            taps.weights.push_back(
                static_cast<int32_t>(std::lround(part / sum * (1 << weight_bits))));
        }
    }
    return all;
}

uint8_t byte_of(int32_t sum) {
    const int32_t level = sum >> weight_bits;
    return static_cast<uint8_t>(level < 0 ? 0 : level > 255 ? 255 : level);
}

Pixels blank_pixels(ImageSize size) {
    return {size, std::vector<uint8_t>(size.area() * channels)};
}

Pixels with_width(const Pixels &source, uint32_t width, Filter filter) {
    const std::vector<Taps> all = taps_for(source.size.width, width, filter);
    Pixels result = blank_pixels({width, source.size.height});
    uint8_t *out = result.rgb.data();
    for (size_t y = 0; y < source.size.height; ++y) {
        const uint8_t *row = &source.rgb[y * source.size.width * channels];
        for (const Taps &taps : all) {
            int32_t red = rounding_half;
            int32_t green = rounding_half;
            int32_t blue = rounding_half;
            const uint8_t *in = row + taps.first * channels;
            for (const int32_t weight : taps.weights) {
                red += weight * in[0];
                green += weight * in[1];
                blue += weight * in[2];
                in += channels;
            }
            *out++ = byte_of(red);
            *out++ = byte_of(green);
            *out++ = byte_of(blue);
        }
    }
    return result;
}

Pixels with_height(const Pixels &source, uint32_t height, Filter filter) {
    const size_t row_bytes = source.size.width * channels;
    Pixels result = blank_pixels({source.size.width, height});
    uint8_t *out = result.rgb.data();
    std::vector<int32_t> row(row_bytes);
    int32_t *sums = row.data();
    for (const Taps &taps : taps_for(source.size.height, height, filter)) {
        std::ranges::fill(row, rounding_half);
        const uint8_t *in = &source.rgb[taps.first * row_bytes];
        for (const int32_t weight : taps.weights) {
            for (size_t x = 0; x < row_bytes; ++x) {
                sums[x] += weight * in[x];
            }
            in += row_bytes;
        }
        out = std::transform(sums, sums + row_bytes, out, byte_of);
    }
    return result;
}

} // namespace

Pixels scaled(const Pixels &source, ImageSize size, Filter filter) {
    if (size.width == source.size.width) {
        return size == source.size ? source : with_height(source, size.height, filter);
    }
    Pixels result = with_width(source, size.width, filter);
    return size == result.size ? std::move(result) : with_height(result, size.height, filter);
}

Pixels cropped(const Pixels &source, uint32_t left, uint32_t top, ImageSize size) {
    Pixels result = blank_pixels(size);
    uint8_t *out = result.rgb.data();
    for (size_t y = top; y < top + size.height; ++y) {
        out = std::copy_n(&source.rgb[(y * source.size.width + left) * channels],
                          size.width * channels, out);
    }
    return result;
}

} // namespace backplane
