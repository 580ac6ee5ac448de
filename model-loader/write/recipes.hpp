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
};

std::span<const Recipe> known_recipes();

// Throws for a type that no recipe has.
const Recipe &recipe_of(bp_type type);

// Spends more bits where llama.cpp does, so that a name means the same size of file in both.
class TypeChooser {
public:
    TypeChooser(const Model &model, bp_type type, bool pure);

    bp_type choose(const Tensor &tensor) const;

private:
    bp_type wanted_for(std::string_view name) const;

    bp_type type_;
    bool pure_;
    std::string_view output_name_;
    uint32_t layer_count_;
    uint32_t expert_count_;
};

} // namespace backplane
