backplane_add_library(decode
    adaptive_drafter.cpp
    draft_costs.cpp
    draft_model.cpp
    encoder.cpp
    engine.cpp
    host_sampling.cpp
    prefix_cache.cpp
    prompt_lookup.cpp
    sampler.cpp
    scheduler.cpp
    scheduler_admission.cpp
    scheduler_sampling.cpp
    step_inputs.cpp
    tower_runner.cpp
    worker_pool.cpp)
target_link_libraries(backplane_decode PUBLIC backplane_runtime Threads::Threads)
