// Matmuls of strips and many tokens, on tiles.
//
// Tiles could multiply quants as they are, but each group's scales would then take the sums out of
// them and back. So a part of a strip is expanded to a panel of BF16, which stays in the L1 cache
// while all the tokens stream past it from the L2.
//
// The rounding to BF16 is small beside that of any quant, but more than the tolerance of float
// weights allows. With those, each factor also meets the remainder of the other.
#include <algorithm>

#include "bf16_panel.hpp"

#include BP_CPU_TILES_HEADER

namespace backplane::cpu::BP_CPU_VARIANT {
namespace {

// 32 KiB, of an L1 cache of 48. Sums are loaded and stored once for each panel.
constexpr uint32_t kPanelGroups = 16;
constexpr uint32_t kPanelColumns = kPanelGroups * kGroupColumns;
static_assert(kPanelColumns % kChunkColumns == 0, "a panel must hold whole blocks of every type");

// A pass takes two tiles of tokens by two of rows, so that each tile loaded serves two products.
constexpr uint32_t kPassTokens = 2 * kTileTokens;
constexpr int kSums = 0;    // four tiles, as [tokens][rows]
constexpr int kTokens = 4;  // two
constexpr int kWeights = 6; // two

// The tokens of a pass whose activations for the next panel it asks for. The strips of a run share
// that, so that the requests to the L3 cache flow evenly.
struct Lookahead {
    uint32_t begin;
    uint32_t end;
};

template <int TokenTiles>
void add_pass(Tiles &tiles, const Bf16Group *panel, uint32_t group_count, const TileGroup *tokens,
              size_t group_stride, Lookahead lookahead, StripSums *sums) {
    const auto corner = [&](int tile) {
        return sums[tile / 2 * kTileTokens].rows + tile % 2 * kLanes;
    };
    unrolled<2 * TokenTiles>(
        [&](auto tile) BP_INLINE { tiles.load<kSums + tile>(corner(tile), sizeof *sums); });

    // Tiles are not renamed, so a load waits for the last use of its tile. This order keeps the two
    // far apart.
    for (uint32_t group = 0; group < group_count; ++group, tokens += group_stride) {
        tiles.stream<kTokens>(tokens, sizeof *tokens);
        tiles.load<kWeights>(panel[group].pairs[0], kCacheLine);
        tiles.add_product<kSums, kTokens, kWeights>();
        tiles.load<kWeights + 1>(panel[group].pairs[1], kCacheLine);
        tiles.add_product<kSums + 1, kTokens, kWeights + 1>();
        if constexpr (TokenTiles == 2) {
            tiles.stream<kTokens + 1>(tokens + kTileTokens, sizeof *tokens);
            tiles.add_product<kSums + 2, kTokens + 1, kWeights>();
            tiles.add_product<kSums + 3, kTokens + 1, kWeights + 1>();
        }
        for (uint32_t token = lookahead.begin; token < lookahead.end; ++token) {
            prefetch(tokens, static_cast<ptrdiff_t>((kPanelGroups * group_stride + token) *
                                                    sizeof *tokens));
        }
    }

    unrolled<2 * TokenTiles>(
        [&](auto tile) BP_INLINE { tiles.store<kSums + tile>(corner(tile), sizeof *sums); });
}

void multiply(const StripRun &run, const TileActivations &in, StripSums *sums) {
    const Terms terms = terms_of(run.type);
    const auto part_at = [&](size_t strip, uint32_t column) {
        return StripPart{run.strips + strip * run.strip_bytes, in.columns, column,
                         std::min(kPanelColumns, in.columns - column)};
    };
    const size_t sums_stride = whole_tiles(in.tokens);

    Tiles tiles;
    Bf16Group panel[kPanelGroups];
    for (uint32_t column = 0; column < in.columns; column += kPanelColumns) {
        const uint32_t columns = std::min(kPanelColumns, in.columns - column);
        const uint32_t group_count = (columns + kGroupColumns - 1) / kGroupColumns;
        const bool is_last = column + columns == in.columns;
        const size_t first_group = column / kGroupColumns * in.group_stride;

        for (uint32_t strip = 0; strip < run.count; ++strip) {
            const auto add_panel = [&](const TileGroup *groups, Lookahead lookahead) {
                for (uint32_t token = 0; token < in.tokens; token += kPassTokens) {
                    const auto pass = in.tokens - token > kTileTokens ? add_pass<2> : add_pass<1>;
                    pass(tiles, panel, group_count, groups + first_group + token, in.group_stride,
                         lookahead, sums + strip * sums_stride + token);
                }
            };
            const Lookahead lookahead{kPassTokens * strip / run.count,
                                      is_last ? 0 : kPassTokens * (strip + 1) / run.count};
            const StripPart next = strip + 1 < run.count ? part_at(strip + 1, column)
                                   : is_last             ? part_at(run.count, 0)
                                                         : part_at(0, column + columns);

            terms.rounded(part_at(strip, column), next, panel);
            add_panel(in.groups, lookahead);
            if (terms.are_floats) {
                add_panel(in.remainders, lookahead);
            }
            if (terms.remainder) {
                terms.remainder(part_at(strip, column), next, panel);
                add_panel(in.groups, {});
            }
        }
    }
}

void round_row(const float *row, uint32_t columns, TileGroup *groups, TileGroup *remainders,
               size_t group_stride) {
    for (uint32_t column = 0; column < columns; column += kGroupColumns) {
        const size_t index = column / kGroupColumns * group_stride;
        const Floats low = load_padded(row, column, columns);
        const Floats high = load_padded(row, column + kGroupPairs, columns);
        store_words(groups[index].pairs, bf16_pairs(low, high));
        if (remainders) {
            store_words(remainders[index].pairs, remainder_pairs(low, high));
        }
    }
}

} // namespace

extern constinit const TileKernels kTileKernels{.round = round_row, .multiply = multiply};

} // namespace backplane::cpu::BP_CPU_VARIANT
