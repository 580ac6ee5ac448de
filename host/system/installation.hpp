// Says where the parts of this installation are. They are found from the program or library that
// holds this code, so that a build tree works, and an installed one can be moved.
#pragma once

#include <filesystem>
#include <string_view>

namespace backplane {

// Returns that program or library, with links resolved. Without /proc, a program's is empty.
std::filesystem::path own_file();

// Where the installation is, and where it is taken to be if that file's place does not tell.
std::filesystem::path installation_prefix();
std::filesystem::path standard_prefix();

// Returns <libdir>/backplane/plugins.
std::filesystem::path plugin_directory();

// Returns one place for all installations, which only an administrator can write.
std::filesystem::path third_party_plugin_directory();

// Returns <libexecdir>/backplane/<name>, whether it exists or not.
std::filesystem::path helper_path(std::string_view name);

// Returns <sysconfdir>/backplane, or %ProgramData%\backplane on Windows. A tree that is not at its
// configured prefix has its own etc/backplane.
std::filesystem::path system_settings_directory();

} // namespace backplane
