// The commands, each in the file of its name. One that fails throws.
#pragma once

#include "command_line.hpp"

namespace backplane {

void list_devices_command(CommandLine &line);
void version_command(CommandLine &line);

} // namespace backplane
