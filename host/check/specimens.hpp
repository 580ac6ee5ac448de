// One node of each operation. A rule that holds for every graph is checked on each of these, so
// that a plugin meets it however few operations it has.
#pragma once

#include <vector>

#include "trial.hpp"

namespace backplane::check {

struct SpecimenShape {
    uint32_t rows_kind = BP_ROWS_TOKENS; // for the operations that can take either
    bp_type type = BP_NONE;              // of a matrix; BP_NONE takes one that the device supports
    uint32_t width = 64;                 // a matrix's is rounded up to whole blocks
    uint32_t matrix_rows = 40;
    uint32_t vocabulary = 70;
    uint32_t head_size = 16;
    uint32_t heads = 2;
    uint32_t cache_heads = 1;
    uint32_t experts = 4;
    uint32_t expert_rows = 40;
};

// BP_OP_SAMPLE comes last, as it must in a graph.
std::vector<uint32_t> all_operations();

bool has_matrix(uint32_t op);
bool has_cache(uint32_t op);
bool keeps_state(uint32_t op); // its cache is a BP_CACHE_STATE

// The operation is one that has a matrix.
bool supports_type(const Device &device, uint32_t op, bp_type type);

// Returns a type of matrix that the device supports in this operation, or else BP_TYPE_F32.
bp_type any_type(const Device &device, uint32_t op);

// Adds the node with inputs of its own, and makes its result an output.
void add_specimen(Trial &trial, uint32_t op, const SpecimenShape &shape = {});

// Compiles one graph of all the specimens that the device supports.
void compile_supported_specimens(Trial &trial, const SpecimenShape &shape = {},
                                 const GraphLimits &limits = Trial::default_limits);

} // namespace backplane::check
