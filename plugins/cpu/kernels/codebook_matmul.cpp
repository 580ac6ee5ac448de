// Matmuls of 8-bit activations and strips of the families kCodebook and kTernary.
//
// Unpacking is most of their work, and fills the registers. So one token takes a tile at a time,
// and two already share a panel.
#include "codebook_readers.hpp"
#include "integer_products.hpp"
#include "variant.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

template <class Reader>
[[gnu::noinline]] void add_lone_token(const typename Reader::Block *blocks, const Activations &in,
                                      StripSums *__restrict sums) {
    constexpr size_t kTileBytes = kStreamedBytes<Reader> * kLanes / kStripRows;
    constexpr int kSteps = kGroupSteps / Reader::kParts;
    static_assert(Reader::kBlockGroups == kChunkGroups);
    for (uint32_t chunk = 0; chunk < in.columns / kChunkColumns; ++chunk, ++blocks) {
        const ActivationChunk &token = in.chunks[chunk * in.chunk_stride];
        size_t wanted = kPrefetchDistance;
        Reader::for_tiles(
            blocks, kChunkGroups, [&](const Reader &tile, uint32_t group, uint32_t row) BP_INLINE {
                unrolled<(kTileBytes + kCacheLine - 1) / kCacheLine>(
                    [&](auto line) BP_INLINE { prefetch(blocks, wanted + line * kCacheLine); });
                wanted += kTileBytes;

                const ActivationGroup &activations = token.groups[group];
                Floats sum = load(sums->rows + row);
                unrolled<Reader::kParts>([&](auto part) BP_INLINE {
                    auto dot = start_dot<Reader::kBits>(activations, part);
                    unrolled<kSteps>([&](auto step_in_part) BP_INLINE {
                        constexpr int kStep = decltype(part)::value * kSteps + step_in_part;
                        dot.add(tile.template quants<kStep>(row), splat_step(activations, kStep));
                    });
                    sum = add_scaled(tile, part, row, dot.total(), activations, sum);
                });
                store(sums->rows + row, sum);
                asm("" ::: "memory"); // or the compiler hoists every broadcast, and spills them all
            });
    }
}

template <class Reader>
void multiply_tiles(const std::byte *strip, const Activations &in, StripSums *sums) {
    if (in.tokens == 1) {
        add_lone_token<Reader>(reinterpret_cast<const typename Reader::Block *>(strip), in, sums);
    } else {
        multiply_by_panel(Reader::kType, kPanelSource<Reader>, strip, in, sums);
    }
}

} // namespace

MatrixKernels codebook_matrix(bp_type type) {
    return formats::with_type(type, []<bp_type Type>() -> MatrixKernels {
        constexpr Family kFamily = format_of(Type).family;
        if constexpr (kFamily == Family::kCodebook || kFamily == Family::kTernary) {
            return {multiply_tiles<ReaderOf<Type>>, decode_row<ReaderOf<Type>>};
        }
        return {};
    });
}

} // namespace backplane::cpu::BP_CPU_VARIANT
