// A weight is uploaded when a program first shows how it is used, in the form that this use needs.
#pragma once

#include "backplane/formats.hpp"
#include "backplane/streaming.h"
#include "session.hpp"

namespace backplane::vulkan {

class Weight {
public:
    Weight(Session &session, const bp_weight_info &info, const bp_weight_source &source)
        : session_(session), info_(info), source_(source) {}
    ~Weight() { session_.gpu().drain(); }
    Weight(const Weight &) = delete;
    Weight &operator=(const Weight &) = delete;

    const bp_weight_info &info() const { return info_; }
    bool is_float() const { return !formats::is_quantized(info_.type); }

    std::vector<float> read_vector() const;
    VkDeviceAddress vector();

    // The matrix as strips, with float rows padded to whole groups. One that exceeds the largest
    // buffer is cut into pieces, at rows that do not depend on its type. A piece has its rows
    // of every expert in turn, each padded to whole strips.
    struct Piece {
        Buffer strips;
        uint32_t first_row;
        uint32_t rows;
        float scale; // a power of two, which brings the weights that it divides into f16's range
    };
    using Pieces = std::shared_ptr<const std::vector<Piece>>;
    Pieces pieces();

    // Uploads a copy that lasts only as long as the caller keeps it.
    Pieces load_pieces() const;

    static bool is_streamed(const bp_weight_info &info) { return info.hints & BP_WEIGHT_STREAM; }

    static uint64_t device_bytes(const bp_weight_info &info);

private:
    // Returns a bound on the weights that it packed.
    float pack(const Piece &piece, size_t first_strip, size_t strip_count, std::byte *to) const;

    Session &session_;
    bp_weight_info info_;
    bp_weight_source source_;
    Buffer vector_;
    Pieces pieces_;
};

} // namespace backplane::vulkan
