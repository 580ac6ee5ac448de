// Declares the readers behind additions.hpp, and what they share.
#pragma once

#include "adapter.hpp"
#include "tensor_views.hpp"

namespace backplane::additions {

// Each block of `count` runs of `size` elements is `ways` equal parts. The view takes a run from
// each part in turn. The first `skipped` elements stay as they are.
inline Pick interleaving(uint64_t count, uint64_t ways, uint64_t size = 1, uint64_t skipped = 0) {
    return [=](uint64_t index) {
        if (index < skipped) {
            return index;
        }
        const uint64_t run = (index - skipped) / size % count;
        return index - run * size + (run % ways * (count / ways) + run / ways) * size;
    };
}

inline std::string architecture_of(const Model &model) {
    return model.metadata.get<std::string>("general.architecture");
}

// Adds an update to the matrix of that name or, where the model keeps that matrix in parts, to each
// of them. Returns false if the model has neither.
bool add_update(Adapter &adapter, const Model &model, const std::string &name,
                const LowRankUpdate &update);

// Takes the two matrices of each update out of a file's tensors, by the endings of their names.
std::map<std::string, LowRankUpdate> pair_matrices(const Model &file, std::string_view a_ending,
                                                   std::string_view b_ending);

void read_peft_folder(Adapter &adapter, const Model &model);

// Returns the tower of a Hugging Face folder, whose tensors still have their own names.
std::optional<Model> read_tower_folder(const std::filesystem::path &folder,
                                       const LoadOptions &options);

// Gives a tower's tensors, from whatever source, the names and layouts that additions.hpp states.
void translate_tower_tensors(Model &tower);

} // namespace backplane::additions
