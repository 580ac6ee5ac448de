backplane_add_library(service
    embedding_model.cpp
    embedding_prompts.cpp
    embedding_queue.cpp
    loaded_model.cpp
    model_pool.cpp
    opened_model.cpp
    request_queue.cpp
    sampling_values.cpp)
target_link_libraries(backplane_service PUBLIC backplane_chat backplane_decode Threads::Threads)
