// The calls to the operating system that downloads need.
#pragma once

#include <filesystem>
#include <string>

namespace backplane::hub {

// Returns a text, fit for a file name, that every later write to the file changes, even one that
// puts the modification time back.
std::string change_stamp(const std::filesystem::path &file);

// Waits until the file's contents would survive a power cut.
void sync_to_disk(const std::filesystem::path &file);

// Ends this process as soon as nobody reads its standard output, however the reader ended.
void exit_when_output_closes();

} // namespace backplane::hub
