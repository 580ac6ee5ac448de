# A program of its own, since libcurl and its thirty libraries would slow the start of every command.
find_package(CURL 7.85 REQUIRED)

add_executable(backplane_pull
    cache.cpp
    environment.cpp
    http.cpp
    hub.cpp
    main.cpp
    model_spec.cpp)
target_link_libraries(backplane_pull PRIVATE
    backplane_config CURL::libcurl nlohmann_json::nlohmann_json)
backplane_install_helper(backplane_pull pull)
