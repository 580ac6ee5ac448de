// What prefill does to the cache before it attends.
#include "cache.cuh"

namespace backplane::cuda {

// Grid: eight tokens; kStoredPieces times 32 elements of their padded keys. Neighbouring lanes have
// different tokens, whose values lie together. In a quantized cache a warp has the elements that
// share a scale.
BP_KERNEL(store_keys, AttentionArguments, 8 * kWarpSize, 4) {
    release_next_kernel();
    const uint32_t slot =
        8 * blockIdx.x + (args.is_quantized ? threadIdx.x / kWarpSize : threadIdx.x % 8);
    const uint32_t index = kStoredPieces * kWarpSize * blockIdx.y +
                           (args.is_quantized ? lane_index() : threadIdx.x / 8);
    const uint32_t head = index / args.padded_size;
    const auto element = [&](int piece) { return index % args.padded_size + piece * kWarpSize; };

    // An encoder's last token fills the last page, so that all of its values are finite.
    const uint32_t token = min(slot, args.out.rows - 1);
    const uint32_t position = args.encodes ? slot : args.step.positions[token];
    const CachedHead cached(args, token, head);
    uint16_t *page = args.encodes ? cached.page(position / kPage) : cached.keys(position);
    await_previous_kernel();
    if (!args.encodes && slot != token) {
        return;
    }
    CachedElement elements[kStoredPieces];
    BP_UNROLL
    for (int piece = 0; piece < kStoredPieces; ++piece) {
        elements[piece] = load_element(args, token, head, element(piece));
    }
    BP_UNROLL
    for (int piece = 0; piece < kStoredPieces; ++piece) {
        store_element(elements[piece], page, position, element(piece), args.padded_size,
                      args.is_quantized);
    }
}

// Copies the pages that prefill sees from a quantized cache into one of f16, since the tensor cores
// take their right operand from memory as it is. Grid: shares of the pages; heads; sequences.
BP_KERNEL(widen_pages, AttentionArguments, kRowThreads, 1) {
    begin_kernel();
    const uint32_t *starts = args.step.sequence_starts + blockIdx.z;
    if (starts[1] - starts[0] <= args.step.most_decoded) {
        return;
    }
    const CachedHead cached(args, starts[0], blockIdx.y);
    const uint32_t first_page = oldest_visible(args, args.step.positions[starts[0]]) / kPage;
    const uint32_t last_page = args.step.positions[starts[1] - 1] / kPage;
    const uint32_t size = args.padded_size;
    const uint32_t part = part_size(size);
    const uint32_t key_rows = kPage * size / 8;

    for (uint32_t page = first_page + blockIdx.x; page <= last_page; page += gridDim.x) {
        const PageReader<true> from{cached.keys(page * kPage), size};
        uint4 *to =
            reinterpret_cast<uint4 *>(args.widened) +
            (cached.page_number(page * kPage) * args.head_count + blockIdx.y) * 2 * key_rows;
        for (uint32_t row = threadIdx.x; row < key_rows; row += kRowThreads) {
            const uint32_t octet = row / part; // of slots, counted through the parts
            to[row] = widened(from.row(row), from.key_scale(octet % 8 * 8 + row % 8,
                                                            octet / 8 * part + row % part / 8 * 8));
            to[key_rows + row] = widened(from.row(key_rows + row),
                                         from.value_scales(row % kPage / 8 * 8, row / kPage * 8));
        }
    }
}

} // namespace backplane::cuda
