find_package(CLI11 REQUIRED)

backplane_add_library(command_line command_line.cpp)
target_link_libraries(backplane_command_line PRIVATE backplane_config CLI11::CLI11)

add_executable(host
    common_options.cpp
    json_output.cpp
    list_devices.cpp
    main.cpp
    prompt_options.cpp
    version.cpp)
target_link_libraries(host PRIVATE
    backplane_command_line
    backplane_loader
    backplane_registry
    nlohmann_json::nlohmann_json)
set_source_files_properties(version.cpp PROPERTIES
    COMPILE_DEFINITIONS "BACKPLANE_VERSION=\"${PROJECT_VERSION}\"")
