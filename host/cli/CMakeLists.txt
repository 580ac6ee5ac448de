backplane_add_library(command_line command_line.cpp)
target_link_libraries(backplane_command_line PRIVATE backplane_config)

# Most of the program. A helper is the same program with one more part, where others have a launcher.
backplane_add_library(commands
    addition_flags.cpp
    bench.cpp
    chat.cpp
    check_plugin.cpp
    check_report.cpp
    common_options.cpp
    config.cpp
    continuation.cpp
    device_listing.cpp
    embed.cpp
    embedding_flags.cpp
    engine_flags.cpp
    grammar_flags.cpp
    helper_program_${system}.cpp
    inspect.cpp
    json_output.cpp
    list_devices.cpp
    llama_option_table.cpp
    llama_options.cpp
    local_models.cpp
    log_flags.cpp
    metadata_flags.cpp
    model_options.cpp
    perplexity.cpp
    profiler.cpp
    program.cpp
    prompt_options.cpp
    ps.cpp
    pull.cpp
    quantize.cpp
    run.cpp
    sampling_flags.cpp
    template_flags.cpp
    terminal.cpp
    terminal_${system}.cpp
    tokenize.cpp
    version.cpp)
target_link_libraries(backplane_commands
    PUBLIC
        backplane_catalog
        backplane_check
        backplane_command_line
        backplane_service
        backplane_write
        nlohmann_json::nlohmann_json)

add_library(backplane_main OBJECT cluster_launcher.cpp main.cpp)
target_link_libraries(backplane_main PUBLIC backplane_commands)

add_executable(host serve_launcher.cpp)
target_link_libraries(host PRIVATE backplane_main)
add_dependencies(host backplane_probe backplane_pull backplane_serve)

if(WIN32)
    add_dependencies(host backplane_check_helper)
else()
    # Windows' console edits lines itself.
    pkg_check_modules(LIBEDIT REQUIRED IMPORTED_TARGET libedit)
    target_link_libraries(backplane_commands PRIVATE PkgConfig::LIBEDIT)
endif()

add_library(backplane_serve_command OBJECT serve.cpp served_models.cpp)
target_link_libraries(backplane_serve_command PUBLIC backplane_commands backplane_server)

add_executable(backplane_serve)
target_link_libraries(backplane_serve PRIVATE backplane_main backplane_serve_command)
backplane_install_helper(backplane_serve serve server)

if(TARGET backplane_ranks)
    add_library(backplane_rank_main OBJECT cluster.cpp)
    target_link_libraries(backplane_rank_main PUBLIC backplane_commands backplane_ranks)

    add_executable(backplane_cluster)
    target_link_libraries(backplane_cluster PRIVATE backplane_rank_main backplane_serve_command)
    backplane_install_helper(backplane_cluster cluster cluster)
    add_dependencies(host backplane_cluster)
endif()
