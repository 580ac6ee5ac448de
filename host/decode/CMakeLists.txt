backplane_add_library(decode
    engine.cpp
    prefix_cache.cpp
    prompt_lookup.cpp
    sampler.cpp
    scheduler.cpp)
target_link_libraries(backplane_decode PUBLIC backplane_runtime)
