backplane_add_library(decode
    engine.cpp
    host_sampling.cpp
    prefix_cache.cpp
    prompt_lookup.cpp
    sampler.cpp
    scheduler.cpp
    scheduler_admission.cpp
    worker_pool.cpp)
target_link_libraries(backplane_decode PUBLIC backplane_runtime Threads::Threads)
