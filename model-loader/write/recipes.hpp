// Defines the kinds of file that we write, and the type that each gives a tensor.
#pragma once

#include <span>
#include <string_view>

#include "model.hpp"

namespace backplane {

struct Recipe {
    std::string_view name; // llama.cpp's
    bp_type type;          // of most matrices
    uint32_t file_type;    // general.file_type has a numbering of its own
    bool is_small = false; // the smaller of two mixtures of that type
};

std::span<const Recipe> known_recipes();

// Throws for a type that no recipe has.
const Recipe &recipe_of(bp_type type, bool is_small);

// Spends more bits where llama.cpp does, so that a name means the same size of file in both.
class TypeChooser {
public:
    TypeChooser(const Model &model, bp_type type, bool pure, bool is_small = false);

    bp_type choose(const Tensor &tensor) const;

private:
    bp_type wanted_for(std::string_view name) const;
    bp_type one_step_finer() const;
    bp_type in_medium_mixture(uint64_t layer) const;
    bp_type for_values(uint64_t layer) const;
    bp_type for_feed_forward_output(uint64_t layer) const;

    bp_type type_;
    bool pure_;
    bool is_small_;
    bool shares_keys_widely_; // among four query heads or more, which makes the values small
    std::string_view output_name_;
    uint32_t layer_count_;
    uint32_t expert_count_;
};

} // namespace backplane
