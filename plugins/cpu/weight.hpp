// A weight is loaded when a program first shows how it is used, in the form that this use needs.
#pragma once

#include <span>
#include <vector>

#include "backplane/strip_packing.hpp"
#include "session.hpp"
#include "tile_plan.hpp"

namespace backplane::cpu {

class Weight {
public:
    Weight(Session &session, const bp_weight_info &info, const bp_weight_source &source);

    const bp_weight_info &info() const { return info_; }

    // As floats, padded with zeros to whole strips.
    const float *vector();

    // As a matrix to multiply. Floats stay as the file has them. Quants are repacked: at once or,
    // where they must stay in their mapping, a strip at a time whenever it is used, into
    // `scratch_bytes()` of the caller's. Each expert has `strip_count()` strips, numbered on from
    // those of the one before.
    void load_strips();
    uint32_t strip_count() const { return divide_up(info_.rows, kStripRows); }
    size_t scratch_bytes() const { return is_resident(strip_count() - 1) ? 0 : strip_bytes_; }
    std::span<const std::byte> resident_strip(uint32_t strip) const; // empty if repacked at use
    void multiply(uint32_t strip, const Activations &in, StripSums *sums, std::byte *scratch) const;
    void multiply(StripRange run, const TileActivations &in, StripSums *sums,
                  std::byte *scratch) const;

    // As a table to look rows up in. Strips serve if there are any, so tied embeddings exist once.
    void load_rows();
    void decode_row(uint32_t row, float *out) const;

    // Returns whether it is read from its file at each use, for lack of memory. One expert of such
    // a weight can be asked for ahead of that use.
    bool stays_in_file() const {
        return (info_.hints & BP_WEIGHT_KEEP_IN_PLACE) && source_.mapping;
    }
    void request_expert(uint32_t expert) const;

    // Empty unless it has repacked the matrix.
    const Memory &strips() const { return strips_; }

    // The memory that it takes of its own, at most.
    static uint64_t resident_bytes(const bp_weight_info &info);

private:
    bool has_floats() const { return !formats::has_integers(info_.type); }
    bool is_resident(uint32_t strip) const;
    const std::byte *strip_at(uint32_t strip, std::byte *scratch) const;
    uint64_t file_offset(uint32_t strip) const;
    uint32_t rows_in(uint32_t strip) const;
    const std::byte *file_rows() const;

    Session &session_;
    bp_weight_info info_;
    bp_weight_source source_;
    const StripFormat &format_;
    MatrixKernels kernels_;
    size_t row_bytes_;
    size_t strip_bytes_;

    std::vector<float> vector_;
    Memory strips_;
    Memory rows_; // in the file's layout, for a table or floats that have no mapping
};

} // namespace backplane::cpu
