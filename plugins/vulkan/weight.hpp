// A weight is uploaded when a program first shows how it is used, in the form that this use needs.
#pragma once

#include "backplane/formats.hpp"
#include "backplane/offloading.hpp"
#include "session.hpp"

namespace backplane::vulkan {

class Weight {
public:
    Weight(Session &session, const bp_weight_info &info, const bp_weight_source &source)
        : session_(session), info_(info), source_(source) {}
    ~Weight() { session_.gpu().drain(); }
    Weight(const Weight &) = delete;
    Weight &operator=(const Weight &) = delete;

    // These three serve backplane/offload.h.
    Weight(Weight &experts, uint32_t slot_count);
    bool borrow(const bp_loan &loan) noexcept;
    void fill(uint32_t slot, uint32_t expert);

    const bp_weight_info &info() const { return info_; }
    bool is_float() const { return !formats::is_quantized(info_.type); }

    std::vector<float> read_vector() const;
    VkDeviceAddress vector();
    VkDeviceAddress codebooks() const; // 0 unless its type has one

    // The matrix as the B of an update: its rows as they are, and which eights of columns it uses.
    struct Expansion {
        VkDeviceAddress rows;
        uint32_t first_eight;
        uint32_t eights;
    };
    Expansion expansion();

    // The matrix as strips, with float rows padded to whole groups. One that exceeds the largest
    // buffer is cut into pieces, at rows that do not depend on its type. A piece has its rows
    // of every expert in turn, each padded to whole strips.
    struct Piece {
        VkDeviceAddress strips;
        uint32_t first_row;
        uint32_t rows;
        float scale; // a power of two, which brings the weights that it divides into f16's range
    };
    using Pieces = std::shared_ptr<const std::vector<Piece>>;
    Pieces pieces();

    // A streamed matrix has no memory of its own. After the first call, pieces() lie in these
    // matrix_bytes() of the caller's, and the second queues an upload into such room.
    void place_at(VkDeviceAddress room);
    void stream_to(const Buffer &room, size_t offset);

    static uint64_t matrix_bytes(const bp_weight_info &info);
    static uint64_t device_bytes(const bp_weight_info &info);

private:
    std::vector<Piece> cut_pieces() const;
    const std::vector<Piece> &measured_pieces();
    const std::vector<float> &host_copy();
    void send(const Piece &piece, uint32_t first_expert, uint32_t count, const Buffer &target,
              size_t to);

    // Both write some strips of a piece, and return a bound on their weights until the pieces are
    // measured. The first shares the work among threads, and takes null for a `to` that is not
    // wanted.
    float write_strips(const Piece &piece, size_t first_strip, size_t strip_count,
                       std::byte *to) const;
    float pack(const Piece &piece, size_t first_strip, size_t strip_count, std::byte *to) const;

    // Returns where a strip of a piece lies in the borrowed ones.
    size_t borrowed_offset(const Piece &piece, size_t strip) const;

    Session &session_;
    bp_weight_info info_;
    bp_weight_source source_;
    Weight *experts_ = nullptr;           // for which this one has slots
    const std::byte *borrowed_ = nullptr; // strips, which take the place of the source
    Buffer pinned_;                       // the same, if the GPU can copy from them
    Buffer vector_;
    std::optional<Expansion> expansion_;
    std::vector<float> host_copy_; // of biases from which slots are filled
    std::vector<Buffer> buffers_;  // by piece, unless the matrix streams
    std::vector<Piece> measured_;  // without addresses
    Pieces pieces_;
};

} // namespace backplane::vulkan
