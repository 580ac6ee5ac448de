# What the host itself needs to know of the models on this machine.
backplane_add_library(catalog catalog.cpp environment.cpp model_spec.cpp)
target_link_libraries(backplane_catalog PUBLIC backplane_config backplane_loader)

# A program of its own, since libcurl and its thirty libraries would slow the start of every command.
find_package(CURL 7.85 REQUIRED)

add_executable(backplane_pull
    cache.cpp
    checksum.cpp
    download.cpp
    http.cpp
    hub.cpp
    main.cpp
    retry.cpp
    verifier.cpp)
backplane_add_system_sources(backplane_pull digest system)
target_link_libraries(backplane_pull PRIVATE
    backplane_catalog
    CURL::libcurl nlohmann_json::nlohmann_json Threads::Threads)
if(WIN32)
    target_link_libraries(backplane_pull PRIVATE bcrypt)
else()
    find_package(OpenSSL REQUIRED COMPONENTS Crypto)
    target_link_libraries(backplane_pull PRIVATE OpenSSL::Crypto)
endif()
backplane_install_helper(backplane_pull pull)
