// Serves the files of the web page.
#pragma once

#include <filesystem>

#include "protocol.hpp"

namespace backplane::server {

// `/` is the folder's index.html, and `/page/NAME` any other of its files.
std::vector<Route> page_routes(const std::filesystem::path &folder);

} // namespace backplane::server
