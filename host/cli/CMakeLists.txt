find_package(CLI11 REQUIRED)
pkg_check_modules(LIBEDIT REQUIRED IMPORTED_TARGET libedit)

backplane_add_library(command_line command_line.cpp)
target_link_libraries(backplane_command_line PRIVATE backplane_config CLI11::CLI11)

# The whole program but for one command, since a helper is the same program with that command in it.
backplane_add_library(commands
    bench.cpp
    chat.cpp
    check_plugin.cpp
    common_options.cpp
    config.cpp
    continuation.cpp
    conversation.cpp
    device_listing.cpp
    engine_flags.cpp
    helper_program.cpp
    inspect.cpp
    json_output.cpp
    list_devices.cpp
    main.cpp
    model_options.cpp
    perplexity.cpp
    profiler.cpp
    prompt_options.cpp
    pull.cpp
    quantize.cpp
    run.cpp
    sampling_flags.cpp
    template_flags.cpp
    terminal.cpp
    tokenize.cpp
    version.cpp)
target_link_libraries(backplane_commands
    PUBLIC
        backplane_check
        backplane_command_line
        backplane_engine
        backplane_loader
        backplane_registry
        backplane_text
        nlohmann_json::nlohmann_json
    PRIVATE PkgConfig::LIBEDIT)
target_compile_definitions(backplane_commands PRIVATE BACKPLANE_VERSION="${PROJECT_VERSION}")

add_executable(backplane_serve serve.cpp)
target_link_libraries(backplane_serve PRIVATE backplane_commands backplane_server)
backplane_install_helper(backplane_serve serve server)

add_executable(host serve_launcher.cpp)
target_link_libraries(host PRIVATE backplane_commands)
add_dependencies(host backplane_probe backplane_pull backplane_serve)
