// The commands, most in the file of its name. One that fails throws.
#pragma once

#include "command_line.hpp"

namespace backplane {

void bench_command(CommandLine &line);
void chat_command(CommandLine &line);
void check_plugin_command(CommandLine &line);
void config_command(CommandLine &line);
void embed_command(CommandLine &line);
void inspect_command(CommandLine &line);
void list_command(CommandLine &line);
void list_devices_command(CommandLine &line);
void llama_options_command(CommandLine &line);
void perplexity_command(CommandLine &line);
void ps_command(CommandLine &line);
void pull_command(CommandLine &line);
void quantize_command(CommandLine &line);
void rm_command(CommandLine &line);
void run_command(CommandLine &line);
void serve_command(CommandLine &line);
void tokenize_command(CommandLine &line);
void version_command(CommandLine &line);

// Runs the one that the arguments name, reports its failure, and returns the exit status.
int run_program(int argc, char **argv);

} // namespace backplane
