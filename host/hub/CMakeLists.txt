# A program of its own, since libcurl and its thirty libraries would slow the start of every command.
find_package(CURL 7.85 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

add_executable(backplane_pull
    cache.cpp
    checksum.cpp
    download.cpp
    environment.cpp
    http.cpp
    hub.cpp
    main.cpp
    model_spec.cpp
    retry.cpp
    system_posix.cpp
    verifier.cpp)
target_link_libraries(backplane_pull PRIVATE
    backplane_config backplane_loader
    CURL::libcurl nlohmann_json::nlohmann_json OpenSSL::Crypto Threads::Threads)
backplane_install_helper(backplane_pull pull)
