// Defines what the registry and the helper `probe` say to each other. The helper is started as
//
//     probe FILE WANTED_KINDS [DEVICE]
//
// and, given the number of one of the plugin's devices, also has that compute the known answer.
#pragma once

namespace backplane::probe_protocol {

// The helper sends these.
inline constexpr const char *stage = "stage";     // with words that complete "it crashed ..."
inline constexpr const char *setting = "setting"; // with a key; the answer is `value`
inline constexpr const char *threw = "threw";     // with words that complete "it ..."
inline constexpr const char *devices = "devices"; // with their sketches; not after a warning
inline constexpr const char *library = "library"; // with a file; only if worth remembering
inline constexpr const char *done = "done";

// The helper receives this.
inline constexpr const char *value = "value"; // with the setting's text, if it has one

} // namespace backplane::probe_protocol

namespace backplane::stages {

inline constexpr const char *loading = "while its file was loaded";
inline constexpr const char *registering = "while it looked for devices";
inline constexpr const char *computing = "while it computed a known answer";
inline constexpr const char *shutting_down = "while it shut down";

} // namespace backplane::stages
