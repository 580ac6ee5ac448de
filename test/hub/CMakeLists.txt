pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib)

backplane_add_test(hub
    SOURCES pull_test.cpp
    LIBRARIES PkgConfig::HTTPLIB Threads::Threads
    DEPENDS host)
