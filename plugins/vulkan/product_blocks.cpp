#include "product_blocks.hpp"

#include <algorithm>
#include <bit>

#include "api.hpp"
#include "backplane/helpers.h"
#include "backplane/strips.hpp"
#include "handover.hpp"

namespace backplane::vulkan {
namespace {

// The count beyond which tiles.comp is faster though mostly empty. For experts it is an average,
// and the shader skips the empty part of a tile.
constexpr uint32_t kLeastTileTokens = 33;
constexpr uint32_t kLeastTileChoices = 16;
static_assert(kLeastTileTokens > kMostHandedTokens, "tiles take no handover");

// Up to so many tokens, full blocks of columns.comp would be too few workgroups for a large GPU.
constexpr uint32_t kMostHalvedTokens = 64;

// With fewer, a split saves less than the dispatch that sums them costs.
constexpr uint32_t kLeastSplitGroups = 16;

// Up to so many rows, whole strips would be too few workgroups for a large GPU.
constexpr uint32_t kMostHalvedRows = 8192;

// The widest workgroup leaves an invocation registers only for plain nibbles and one token.
uint32_t most_column_threads(bp_type type, uint32_t tokens) {
    const formats::Format format = formats::format_of(type);
    const bool is_light = format.bits <= 4 && !format.has_factors() && !format.has_offset() &&
                          !format.has_tiny_factors();
    return is_light && tokens == 1 ? 1024 : 512;
}

// Returns the shared memory that columns.comp fills with a type's codebook.
uint32_t codebook_bytes(bp_type type) {
    const int index_bits = formats::codebook_format_of(type).index_bits;
    return index_bits == 0 ? 0 : sizeof(uint32_t) << index_bits;
}

} // namespace

Experts::Experts(const bp_graph &graph, const bp_node &product)
    : count(bp_graph_weight(&graph, product.weights[0])->depth),
      are_summed(product.op == BP_OP_EXPERT_SUM), are_heads(product.op == BP_OP_HEAD_MATMUL) {
    if (are_heads) {
        chosen = count;
    } else if (product.op != BP_OP_MATMUL) {
        chosen = bp_graph_value(&graph, product.inputs[1])->width / 2;
    }
}

Blocks::Blocks(uint32_t tokens, const Experts &experts, Path path) {
    const auto size_for = [&](uint32_t members, uint32_t least_for_tiles) {
        return path == Path::kMatrix && members >= least_for_tiles
                   ? kTileSide
                   : std::min(kMostColumnTokens, std::bit_ceil(members));
    };
    const uint32_t choices = tokens * experts.chosen;
    if (choices == 0 && path == Path::kMatrix && tokens >= kLeastNarrowTokens) {
        size = tokens <= kMostNarrowTokens ? round_up(tokens, 16U) : kTileSide;
        count = divide_up(tokens, size);
    } else if (choices == 0 && tokens <= kMostHalvedTokens) {
        size = std::min(std::bit_ceil(tokens), kMostColumnTokens / 2);
        count = divide_up(tokens, size);
    } else if (choices == 0 || experts.are_heads) {
        kind = experts.are_heads ? BlockKind::kHead : BlockKind::kTokens;
        size = size_for(tokens, kLeastTileTokens);
        count = divide_up(tokens, size) * experts.count;
    } else if (choices <= experts.count) { // too few share an expert to repay sorting them
        kind = experts.are_summed ? BlockKind::kSum : BlockKind::kChoice;
        count = experts.are_summed ? tokens : choices;
    } else {
        kind = BlockKind::kSorted;
        size = size_for(divide_up(choices, experts.count), kLeastTileChoices);
        count = choices / size + experts.count; // each expert's last may be short
    }
}

uint32_t Blocks::splits(const ProductSize &product) const {
    if (size != kTileSide || kind != BlockKind::kTokens) {
        return 1;
    }
    const uint32_t room = kMostSplitTiles / (count * divide_up(product.rows, kTileSide));
    return std::clamp(std::min(room, product.groups / kLeastSplitGroups), 1U, kMostTileSplits);
}

ColumnShape Blocks::shape_columns(const ProductSize &product, bool hands_over,
                                  const Hardware &hardware) const {
    // Full blocks of tokens need so many registers that small workgroups fit better.
    if (size == kMostColumnTokens) {
        return {strips::kStripRows, kRowThreads};
    }
    const uint32_t teams = product.is_gated ? 2 : 1;
    const uint64_t all_rows = uint64_t{count} * product.rows;
    const bool is_halved = !hands_over && all_rows * teams <= kMostHalvedRows;
    const uint32_t rows = strips::kStripRows / (is_halved ? 2 : 1);

    // All workgroups should run at once, and each four rows of an invocation have columns to do.
    // A gated product of quants and one token is fastest with the power of two nearest to half.
    const bool is_float = !formats::is_quantized(product.type);
    const uint32_t quarters = product.is_gated && size == 1 && !is_float ? 3 : 4;
    const uint64_t share = kResidentThreads * rows / all_rows * quarters / 4;
    const uint32_t parts = is_float ? kFloatParts : 1;
    const uint64_t wanted = std::min<uint64_t>(share, teams * product.groups * parts * rows / 4);
    const uint32_t most =
        std::min(most_column_threads(product.type, size),
                 hardware.widest_workgroup(kColumnSharedBytes * size,
                                           codebook_bytes(product.type) +
                                               codebook_bytes(product.gate_type)));
    return {rows,
            static_cast<uint32_t>(std::bit_floor(std::clamp<uint64_t>(wanted, kRowThreads, most)))};
}

// Each subgroup should have a few groups of columns. All workgroups should run at once, unless they
// have so many tokens that they cannot anyway.
ColumnShape Blocks::shape_narrow(const ProductSize &product, const Hardware &hardware) const {
    const uint32_t teams = product.is_gated ? 2 : 1;
    const uint64_t share = (size == kMostNarrowTokens ? 2 : 1) * kResidentThreads *
                           strips::kStripRows / count / product.rows;
    const uint64_t wanted =
        std::min<uint64_t>(share, teams * product.groups * strips::kStripRows / 2);
    const uint32_t most = std::min(512U, hardware.widest_workgroup(kNarrowSharedBytes, 256));
    return {strips::kStripRows,
            static_cast<uint32_t>(std::bit_floor(std::clamp<uint64_t>(wanted, kRowThreads, most)))};
}

// Blocks are smaller than kMostColumnTokens only where one would do for the average expert.
uint64_t Blocks::most(uint32_t tokens, const Experts &experts) {
    return uint64_t{tokens} * experts.chosen / kMostColumnTokens + uint64_t{2} * experts.count;
}

uint64_t Blocks::most_words(uint32_t tokens, const Experts &experts) {
    return uint64_t{tokens} * experts.chosen + uint64_t{kTileSide} * experts.count +
           kBlockHeader * most(tokens, experts);
}

} // namespace backplane::vulkan
