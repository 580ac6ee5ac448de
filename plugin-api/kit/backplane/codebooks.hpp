// For plugins written in C++: the codebooks of backplane/codebooks.h as constants, and a reader for
// the quants of their types. No part of the ABI.
#pragma once

#include "backplane/codebooks.h"
#include "backplane/formats.hpp"

namespace backplane::formats {

template <bp_type Type>
struct Codebook;

#define BP_ROW(TYPE, codebook, entry_length, index_bits, ...)                                      \
    template <>                                                                                    \
    struct Codebook<BP_TYPE_##TYPE> {                                                              \
        alignas(64) static constexpr uint32_t kEntries[1 << (index_bits)] = BP_##codebook          \
            ##_CODEBOOK;                                                                           \
    };
BP_CODEBOOK_FORMATS(BP_ROW)
#undef BP_ROW

// Returns the 8 quants of an octet: 0 to 3 in the low halves of the bytes, and 4 to 7 in the high
// ones. `entries` are those of the type's codebook, wherever a kernel keeps them.
template <bp_type Type>
BP_ANYWHERE inline uint32_t eight_quants(const bp_octet &octet, const uint32_t *entries) {
    constexpr bool kHasTwo = codebook_format_of(Type).entry_length == 4;
    return entries[octet.indices[0]] | (kHasTwo ? entries[octet.indices[1]] << 4 : 0) |
           spread_signs(octet.signs) << 3;
}

} // namespace backplane::formats
