#include "run_program.hpp"

#include "test_files.hpp"

namespace backplane::test {

RunResult run_host(std::vector<std::string> arguments, const RunOptions &options) {
    arguments.insert(arguments.begin(), build_path("bin/host"));
    return run_program(arguments, options);
}

} // namespace backplane::test
