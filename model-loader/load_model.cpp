// Chooses the reader for a file or a folder.
#include "embedder_files.hpp"
#include "families.hpp"
#include "file_error.hpp"
#include "foreign_file.hpp"
#include "gguf.hpp"
#include "huggingface/folder.hpp"
#include "legacy/old_model.hpp"
#include "quantizer_traces.hpp"

namespace backplane {
namespace {

Model read_file(const std::shared_ptr<const InputFile> &file, const LoadOptions &options) {
    refuse_foreign_file(*file);
    // A file cut off inside its magic still counts, and is told that it is incomplete.
    const std::string magic = file->read_magic();
    if (gguf_magic.starts_with(magic)) {
        Model model = with_other_parts(read_gguf(file, options), options);
        refuse_foreign_gguf(model);
        if (!options.only_describes) {
            fold_matrix_scales(model);
        }
        repair_embedder(model);
        repair_gguf(model);
        if (!options.only_describes) {
            group_rotated_value_heads(model);
        }
        return model;
    }
    if (legacy::has_magic(magic)) {
        return legacy::read_model(file, options);
    }
    refuse_unknown_file(*file);
}

} // namespace

Model load_model(const std::filesystem::path &path, const LoadOptions &options) {
    if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
        refuse_foreign_folder(path);
        return huggingface::read_folder(path, options);
    }
    Model model = read_file(std::make_shared<const InputFile>(path, options.map), options);
    if (model.format != "gguf" || model.version == 1) {
        model.notices.emplace_back(
            "to convert this old format, run `backplane quantize IN OUT.gguf copy`");
    }
    return model;
}

} // namespace backplane
