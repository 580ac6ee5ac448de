// Texts that change when something changes that a probe's outcome may rest on.
#pragma once

#include <filesystem>
#include <string>

namespace backplane {

std::string machine_name_on_network();

// Empty if the boot cannot be told.
std::string boot_id();

// By the time of the last change, which unlike that of the last write is not set back by a copy.
std::string file_stamp(const std::filesystem::path &path);

// Any variable may steer a driver, but for those that a shell changes as it goes.
std::string environment_text();

// Of the places where a driver or a card that is newly installed shows.
std::string search_path_stamps();

} // namespace backplane
