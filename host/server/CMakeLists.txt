add_subdirectory(http)
add_subdirectory(page)

find_package(ZLIB REQUIRED)

backplane_add_library(server
    access.cpp
    api.cpp
    client.cpp
    completion.cpp
    content_encoding.cpp
    json.cpp
    memory_reserve.cpp
    metrics.cpp
    model_choice.cpp
    page.cpp
    protocols/anthropic_messages.cpp
    protocols/chat_completions.cpp
    protocols/completions.cpp
    protocols/content.cpp
    protocols/embeddings.cpp
    protocols/json_writer.cpp
    protocols/llama_server.cpp
    protocols/model_lists.cpp
    protocols/ollama.cpp
    protocols/openai.cpp
    protocols/parameters.cpp
    protocols/replies.cpp
    protocols/response_store.cpp
    protocols/responses.cpp
    protocols/routes.cpp
    server_process_${system}.cpp
    worker_pool.cpp)
target_link_libraries(backplane_server
    PUBLIC backplane_http backplane_service nlohmann_json::nlohmann_json
    PRIVATE PkgConfig::UTF8PROC ZLIB::ZLIB)
