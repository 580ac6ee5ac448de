#include "part_files.hpp"

#include "foreign_file.hpp"

namespace backplane {

std::shared_ptr<const InputFile> open_part(const Model &model, size_t index,
                                           const LoadOptions &options) {
    const std::filesystem::path &path = model.files[index];
    if (!std::filesystem::exists(path)) {
        throw FileError(model.path, "part {} of {} is missing; download {} into the same folder",
                        index + 1, model.files.size(), path.filename().string());
    }
    auto file = std::make_shared<const InputFile>(path, options.map);
    refuse_foreign_file(*file);
    return file;
}

FileError foreign_part(const Model &model, const std::filesystem::path &part,
                       std::string_view cause) {
    return {part, "this part does not belong with {}: {}; download all {} parts of one model",
            model.path.filename().string(), cause, model.files.size()};
}

} // namespace backplane
