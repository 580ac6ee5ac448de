backplane_add_library(runtime
    device_limits.cpp
    engine_options.cpp
    file_watch.cpp
    loading.cpp
    node_devices.cpp
    pipeline.cpp
    placement.cpp
    prediction.cpp
    profile.cpp
    profile_table.cpp
    route.cpp
    sequences.cpp)
target_link_libraries(backplane_runtime PUBLIC backplane_models)
