backplane_add_test(runtime
    SOURCES placement_test.cpp profile_table_test.cpp
    LIBRARIES backplane_runtime backplane_tiny_model
        nlohmann_json::nlohmann_json
    DEPENDS cpu-avx2 cpu-avx512 cpu-baseline mock-gpu)
