add_subdirectory(http)

find_package(ZLIB REQUIRED)

backplane_add_library(server
    access.cpp
    api.cpp
    client.cpp
    completion.cpp
    completion_request.cpp
    content_encoding.cpp
    json.cpp
    metrics.cpp
    reply.cpp
    routes.cpp
    server_process_${system}.cpp
    worker_pool.cpp)
target_link_libraries(backplane_server
    PUBLIC backplane_http backplane_service nlohmann_json::nlohmann_json
    PRIVATE PkgConfig::UTF8PROC ZLIB::ZLIB)
