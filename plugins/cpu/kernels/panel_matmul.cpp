// Prefill with quantized strips of any family. Each chunk is unpacked once, into a panel that all
// the tokens then use. There is a kernel for each form that types unpack to, and not for each type.
#include <span>

#include "integer_products.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

template <class Reader>
[[gnu::noinline]] void multiply_panels(PanelSource<Panel> source, const std::byte *strip,
                                       const Activations &in, StripSums *sums) {
    for_panels<Dot<Reader::kBits>::kPrefillTokens>(
        source, strip, in, sums,
        [](const Panel &panel, auto count, const ActivationChunk *tokens, uint32_t group_count,
           StripSums *own)
            BP_INLINE { add_chunk<Reader, count>(panel.groups, group_count, tokens, own); });
}

template <class Reader>
[[gnu::noinline]] void decode_panels(PanelSource<Panel> source, const std::byte *blocks,
                                     uint32_t row, uint32_t columns, float *out) {
    using Quant = std::conditional_t<Dot<Reader::kBits>::kSignedQuants, int8_t, uint8_t>;
    for (uint32_t column = 0; column < columns; column += kChunkColumns) {
        const uint32_t group_count = std::min(kChunkGroups, (columns - column) / kGroupColumns);
        Panel panel;
        source.unpack(blocks, group_count, panel);
        blocks += group_count * source.group_bytes;
        for (const PanelGroup &group : std::span(panel.groups, group_count)) {
            for (uint32_t i = 0; i < kGroupColumns; ++i) {
                const auto quant = static_cast<Quant>(group.steps[i / 4].words[row] >> i % 4 * 8);
                const int centred = quant - centre_of(Reader::kBits) - Reader::kZero;
                const uint32_t part = i * Reader::kParts / kGroupColumns;
                *out++ = group.scales[part][row] * static_cast<float>(centred) +
                         (Reader::kHasOffset ? group.offsets[part][row] : 0);
            }
        }
    }
}

} // namespace

void multiply_by_panel(bp_type type, PanelSource<Panel> source, const std::byte *strip,
                       const Activations &in, StripSums *sums) {
    formats::with_type(type, [&]<bp_type Type>() {
        if constexpr (formats::has_integers(Type)) {
            multiply_panels<PanelReaderOf<Unpacked<Type>>>(source, strip, in, sums);
        }
    });
}

void decode_by_panel(bp_type type, PanelSource<Panel> source, const std::byte *strip, uint32_t row,
                     uint32_t columns, float *out) {
    formats::with_type(type, [&]<bp_type Type>() {
        if constexpr (formats::has_integers(Type)) {
            decode_panels<PanelReaderOf<Unpacked<Type>>>(source, strip, row, columns, out);
        }
    });
}

} // namespace backplane::cpu::BP_CPU_VARIANT
