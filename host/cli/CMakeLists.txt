find_package(CLI11 REQUIRED)

backplane_add_library(command_line command_line.cpp)
target_link_libraries(backplane_command_line PRIVATE backplane_config CLI11::CLI11)

# All of the program but its main(), since some helpers are the same program with one command more.
backplane_add_library(commands
    check_plugin.cpp
    common_options.cpp
    config.cpp
    device_listing.cpp
    continuation.cpp
    helper_program.cpp
    inspect.cpp
    json_output.cpp
    list_devices.cpp
    model_options.cpp
    prompt_options.cpp
    pull.cpp
    quantize.cpp
    tokenize.cpp
    bench.cpp
    engine_flags.cpp
    perplexity.cpp
    profiler.cpp
    run.cpp
    sampling_flags.cpp
    version.cpp)
target_link_libraries(backplane_commands PUBLIC
    backplane_check
    backplane_command_line
    backplane_engine
    backplane_loader
    backplane_registry
    backplane_text
    nlohmann_json::nlohmann_json)
set_source_files_properties(version.cpp PROPERTIES
    COMPILE_DEFINITIONS "BACKPLANE_VERSION=\"${PROJECT_VERSION}\"")

# Helpers are found relative to the program, so that an installed tree can be moved.
add_dependencies(host backplane_probe backplane_pull)
file(RELATIVE_PATH bin_to_libexecdir
    "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBEXECDIR}")
set_source_files_properties(helper_program.cpp PROPERTIES
    COMPILE_DEFINITIONS "BACKPLANE_BIN_TO_LIBEXECDIR=\"${bin_to_libexecdir}\"")
add_executable(host main.cpp)
target_link_libraries(host PRIVATE backplane_commands)
add_dependencies(host backplane_pull)
