backplane_add_library(check
    attention_cases.cpp
    check_step.cpp
    claim_cases.cpp
    conformance.cpp
    contract_cases.cpp
    encoder_cases.cpp
    expert_cases.cpp
    judge.cpp
    latent_cases.cpp
    matmul_cases.cpp
    model_cases.cpp
    offload_claims.cpp
    operation_bench.cpp
    plugin_check.cpp
    process_watch_${system}.cpp
    random_data.cpp
    range_cases.cpp
    recurrent_cases.cpp
    reference.cpp
    reference_attention.cpp
    reference_layers.cpp
    reference_math.cpp
    reference_sampling.cpp
    row_cases.cpp
    sampling_cases.cpp
    size_cases.cpp
    specimens.cpp
    step_cases.cpp
    trial.cpp
    worker.cpp
    worker_${system}.cpp)
target_link_libraries(backplane_check PUBLIC backplane_devices)

if(WIN32)
    add_executable(backplane_check_helper helper_windows.cpp)
    target_link_libraries(backplane_check_helper PRIVATE backplane_check)
    backplane_install_helper(backplane_check_helper check)
endif()
