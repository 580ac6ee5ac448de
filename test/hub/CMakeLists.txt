pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

backplane_add_test(hub
    SOURCES cache_test.cpp choice_test.cpp pull_test.cpp transfer_test.cpp
    LIBRARIES backplane_config backplane_loader OpenSSL::Crypto PkgConfig::HTTPLIB Threads::Threads
    DEPENDS host)
