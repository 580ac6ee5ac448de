# Beast compiles slowly, so it has a target of its own that includes nothing else of the project.
find_package(Boost 1.74 REQUIRED CONFIG)

backplane_add_library(http http_server.cpp)
target_link_libraries(backplane_http PRIVATE Boost::headers Threads::Threads)
