// The arrays of a step that shaders read, as one block of words.
#pragma once

#include <map>
#include <vector>

#include "backplane/graph.h"
#include "shader_arguments.hpp"

namespace backplane::vulkan {

// RoPE's frequencies, by their weight. Shaders' sines are too coarse for the angles of a long
// context, so the host computes them.
using Frequencies = std::map<uint32_t, std::vector<float>>;

struct StepData {
    static constexpr size_t kRunBytes = 16;

    StepData(const bp_step &step, uint32_t page_table_count, const Frequencies &frequencies);

    static size_t most_bytes(const bp_graph &graph);

    std::vector<uint32_t> words;

    // Offsets in bytes. The runs come first.
    size_t sequences = 0; // each like a run, but with all its tokens
    size_t tokens = 0;
    size_t positions = 0;
    size_t selected = 0; // and then, for each, the tokens of its sequence from there on
    size_t page_tables = 0;
    std::map<uint32_t, size_t> angles;

    uint32_t run_count = 0;
    uint32_t longest_run = 0;
    uint32_t longest_sequence = 0;
    uint32_t longest_context = 0;
};

} // namespace backplane::vulkan
