backplane_add_library(engine
    architectures/architectures.cpp
    architectures/gpt2.cpp
    architectures/llama.cpp
    device_limits.cpp
    engine.cpp
    generation.cpp
    model_graph.cpp
    partition.cpp
    pipeline.cpp
    placement.cpp
    prediction.cpp
    profile.cpp
    profile_table.cpp
    route.cpp
    sampler.cpp
    sequences.cpp)
target_link_libraries(backplane_engine PUBLIC backplane_loader backplane_registry)
