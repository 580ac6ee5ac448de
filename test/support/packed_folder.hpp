// The files of a Hugging Face folder as one string, which is all that a fuzzer can take.
#pragma once

#include <algorithm>
#include <array>

#include "test_files.hpp"

namespace backplane::test {

constexpr std::string_view packed_separator = "\n-----\n";
constexpr std::array packed_names = {"config.json",           "tokenizer.json",
                                     "tokenizer_config.json", "generation_config.json",
                                     "model.safetensors",     "model.safetensors.index.json",
                                     "tokenizer.model"};

inline void keep_fuzz_seed_of_folder(const std::filesystem::path &folder) {
    std::string packed;
    for (const char *name : packed_names) {
        packed.append(exists(folder / name) ? read_file(folder / name) : "")
            .append(packed_separator);
    }
    keep_fuzz_seed("folder", packed);
}

// An empty file is left out.
inline void unpack_folder(std::string_view packed, const std::filesystem::path &folder) {
    for (const char *name : packed_names) {
        const std::string_view bytes = packed.substr(0, packed.find(packed_separator));
        if (bytes.empty()) {
            remove(folder / name);
        } else {
            write_file(folder / name, bytes);
        }
        packed.remove_prefix(std::min(bytes.size() + packed_separator.size(), packed.size()));
    }
}

} // namespace backplane::test
