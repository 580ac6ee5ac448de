backplane_add_library(check
    attention_cases.cpp
    check_step.cpp
    conformance.cpp
    expert_cases.cpp
    judge.cpp
    matmul_cases.cpp
    model_cases.cpp
    random_data.cpp
    recurrent_cases.cpp
    reference.cpp
    reference_layers.cpp
    reference_math.cpp
    row_cases.cpp
    step_cases.cpp
    trial.cpp)
target_link_libraries(backplane_check PUBLIC backplane_registry)
