backplane_add_test(devices
    SOURCES probing_test.cpp registry_test.cpp
    POSIX probing_posix_test.cpp unused_cards_test.cpp
    WINDOWS probing_windows_test.cpp
    LIBRARIES backplane_devices backplane_tiny_model linked-example nlohmann_json::nlohmann_json
    DEPENDS host cpu-baseline mock-plugin mock-twin no-entry)
