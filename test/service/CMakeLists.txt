backplane_add_test(service
    SOURCES service_test.cpp
    LIBRARIES backplane_service backplane_tiny_model
    DEPENDS cpu-baseline mock-gpu)
