// Says how the operating system names files, and writes lists of them.
#pragma once

namespace backplane {

#ifdef _WIN32
inline constexpr const char *library_suffix = ".dll";
inline constexpr const char *program_suffix = ".exe";
inline constexpr char path_list_separator = ';';
inline constexpr const char *path_list_separator_name = "semicolon";
inline constexpr bool file_names_have_case = false;
inline constexpr const char *user_folder_variables = "APPDATA";
inline constexpr const char *home_variable = "USERPROFILE";
#else
inline constexpr const char *library_suffix = ".so";
inline constexpr const char *program_suffix = "";
inline constexpr char path_list_separator = ':';
inline constexpr const char *path_list_separator_name = "colon";
inline constexpr bool file_names_have_case = true;
inline constexpr const char *user_folder_variables = "HOME or XDG_CONFIG_HOME";
inline constexpr const char *home_variable = "HOME";
#endif

} // namespace backplane
