backplane_add_test(config
    SOURCES command_test.cpp settings_test.cpp
    LIBRARIES backplane_config nlohmann_json::nlohmann_json Threads::Threads
    DEPENDS host)
