backplane_add_library(models
    architectures/architectures.cpp
    architectures/feed_forward.cpp
    architectures/gemma.cpp
    architectures/gemma4.cpp
    architectures/gpt2.cpp
    architectures/gpt_oss.cpp
    architectures/llama.cpp
    architectures/phi3.cpp
    architectures/qwen35.cpp
    architectures/rope.cpp
    model_builder.cpp
    model_graph.cpp)
target_link_libraries(backplane_models PUBLIC backplane_devices backplane_loader)
