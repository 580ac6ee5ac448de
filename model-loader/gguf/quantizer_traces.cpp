#include "quantizer_traces.hpp"

#include <algorithm>
#include <set>

#include "backplane/graph.h"
#include "file_error.hpp"
#include "scaled_blocks.hpp"
#include "tensor_views.hpp"

namespace backplane {

void fold_matrix_scales(Model &model) {
    // Gemma 4 has a scale for each expert in any type, and its architecture applies it.
    const bool scales_experts =
        model.metadata.find<std::string>("general.architecture") == "gemma4";
    std::set<std::string> folded;
    for (Tensor &matrix : model.tensors) {
        if ((matrix.type != BP_TYPE_NVFP4 && matrix.type != BP_TYPE_F8_E4M3) ||
            matrix.shape.size() < 2 || !matrix.name.ends_with(".weight")) {
            continue;
        }
        const std::string layer = matrix.name.substr(0, matrix.name.rfind('.'));
        const Tensor *scales = model.find_tensor(layer + ".scale");
        if (!scales || !bp_traits(scales->type).name ||
            (scales_experts && layer.ends_with(".ffn_down_exps"))) {
            continue;
        }
        const uint64_t all_rows = matrix.element_count() / matrix.shape[0];
        const uint64_t count = scales->element_count();
        if (count != all_rows && count != all_rows / matrix.shape[1]) {
            throw FileError(
                model.path,
                "tensor {} has {} numbers, which is not one for each matrix or row; use "
                "a file of another weight type",
                quoted_excerpt(scales->name), count);
        }
        if (matrix.type == BP_TYPE_F8_E4M3 && model.find_tensor(layer + ".input_scale")) {
            matrix.hints = BP_WEIGHT_FP8_ACTIVATIONS;
        }
        matrix = with_scales(matrix, *scales, {all_rows / count, matrix.shape[0]});
        folded.insert({layer + ".scale", layer + ".input_scale"});
    }
    std::erase_if(model.tensors,
                  [&](const Tensor &tensor) { return folded.contains(tensor.name); });
}

void group_rotated_value_heads(Model &model) {
    constexpr std::string_view flag = "prism.hadamard.gdn_v_grouped";
    Metadata &metadata = model.metadata;
    const std::string ssm =
        metadata.find<std::string>("general.architecture").value_or("") + ".ssm.";
    if (!metadata.find<bool>(flag).value_or(false) || !metadata.contains(ssm + "group_count")) {
        return;
    }
    const uint64_t key_heads = metadata.get<uint32_t>(ssm + "group_count");
    const uint64_t heads = metadata.get<uint32_t>(ssm + "time_step_rank");
    const uint64_t values = metadata.get<uint32_t>(ssm + "inner_size");
    if (key_heads == 0 || heads == 0 || heads % key_heads != 0 || values == 0 ||
        values % heads != 0) {
        throw FileError(
            model.path,
            "{} is set, but the value heads do not form groups; download the model again", flag);
    }

    // In each of these, the heads are the last rows, and have so many each.
    const std::pair<std::string_view, uint64_t> parts[] = {{".attn_qkv.weight", values / heads},
                                                           {".attn_gate.weight", values / heads},
                                                           {".ssm_conv1d.weight", values / heads},
                                                           {".ssm_alpha.weight", 1},
                                                           {".ssm_beta.weight", 1},
                                                           {".ssm_dt.bias", 1},
                                                           {".ssm_a", 1}};
    for (Tensor &tensor : model.tensors) {
        const auto *part = std::ranges::find_if(
            parts, [&](const auto &known) { return tensor.name.ends_with(known.first); });
        if (part == std::end(parts) || row_count(tensor) < heads * part->second) {
            continue;
        }
        const uint64_t size = part->second;
        const uint64_t skipped = row_count(tensor) - heads * size;
        const uint64_t group = heads / key_heads;
        tensor = picked_rows(tensor, row_count(tensor), [=](uint64_t row) {
            const uint64_t head = (row - skipped) / size;
            return row < skipped ? row
                                 : skipped + (head % group * key_heads + head / group) * size +
                                       (row - skipped) % size;
        });
    }
    metadata.erase(flag);
    metadata.set(ssm + "v_head_reordered", false);
}

} // namespace backplane
