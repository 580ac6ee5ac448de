find_package(OpenSSL REQUIRED COMPONENTS Crypto)

backplane_add_test(hub
    SOURCES cache_test.cpp choice_test.cpp pull_test.cpp transfer_test.cpp
    LIBRARIES backplane_config backplane_http backplane_loader OpenSSL::Crypto Threads::Threads
    DEPENDS host)
