backplane_add_test(engine
    SOURCES engine_test.cpp placement_test.cpp profile_table_test.cpp sampler_test.cpp
        scheduler_test.cpp
    LIBRARIES backplane_engine backplane_seeded_model backplane_tiny_model
    DEPENDS cpu-baseline mock-gpu)
