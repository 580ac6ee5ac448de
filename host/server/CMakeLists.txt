pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib)

backplane_add_library(server
    access.cpp
    api.cpp
    completion.cpp
    completion_request.cpp
    http_server.cpp
    json.cpp
    metrics.cpp
    reply.cpp
    stop_signal.cpp)
target_link_libraries(backplane_server
    PUBLIC backplane_service nlohmann_json::nlohmann_json
    PRIVATE PkgConfig::HTTPLIB PkgConfig::UTF8PROC)

# The thread pool in newer headers calls libcrypto, which the library's pkg-config file keeps private.
if(HTTPLIB_CFLAGS MATCHES OPENSSL_SUPPORT)
    pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
    target_link_libraries(backplane_server PRIVATE PkgConfig::CRYPTO)
endif()
