# A program of its own: it starts quickly, and serves the programs that embed the library too.
add_executable(backplane_probe main.cpp)
target_link_libraries(backplane_probe PRIVATE backplane_devices)
backplane_install_helper(backplane_probe probe)
