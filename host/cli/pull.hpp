#pragma once

#include <filesystem>
#include <string_view>

namespace backplane {

// Downloads what the Hugging Face cache lacks of OWNER/REPO[:QUANT], and returns the path to load.
std::filesystem::path fetch_model(std::string_view spec);

} // namespace backplane
