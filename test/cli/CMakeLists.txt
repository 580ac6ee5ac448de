backplane_add_test(cli
    SOURCES command_line_test.cpp host_test.cpp
    LIBRARIES backplane_command_line nlohmann_json::nlohmann_json
    DEPENDS host example mock-plugin)
