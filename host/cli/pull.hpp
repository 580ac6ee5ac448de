#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace backplane {

// From now on fetch_model gives only what the cache has. `origin` is where the setting was made.
void forbid_downloads(std::string origin);

// Says whether fetch_model takes the projector for images too, as it does until this is called.
void fetch_projectors(bool fetches);

// Downloads what the Hugging Face cache lacks of OWNER/REPO[:QUANT], and returns the path to load.
std::filesystem::path fetch_model(std::string_view spec);

} // namespace backplane
