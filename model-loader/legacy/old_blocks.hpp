// Describes the block layouts of the files before GGUF, and their conversion to today's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "model.hpp"

namespace backplane::legacy {

// These are in the order in which they appeared.
enum class Container : uint8_t { ggml, ggmf, ggjt_1, ggjt_2, ggjt_3 };

// Describes how blocks of one obsolete kind are stored.
struct OldLayout {
    bp_type type; // that they become
    uint32_t block_length;
    uint32_t block_bytes;
    void (*convert)(const std::byte *block, std::byte *out);
    std::string_view retired_type; // empty if the type lives on

    uint64_t bytes_of(uint64_t weights) const { return weights / block_length * block_bytes; }
};

// Returns null if the container stores this type as GGUF does.
const OldLayout *find_old_layout(Container container, uint32_t type);

// For their first days, Q4_0 and Q4_1 rows held each field of all their blocks in one run, and no
// version says so. Read in the wrong way, some scales come from quants, and few of those are
// numbers that a scale could be. `rows` are whole rows of one of these two types.
bool has_planar_rows(const OldLayout &layout, std::span<const std::byte> rows, uint64_t columns);

using ReadBytes = decltype(Tensor::read);

// Gives `tensor` a `read` in today's layout, from one that gives the bytes of the file.
Tensor converted(Tensor tensor, const OldLayout &layout, bool is_planar, ReadBytes read_stored);

} // namespace backplane::legacy
