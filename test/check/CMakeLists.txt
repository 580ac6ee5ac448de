backplane_add_test(check
    SOURCES check_test.cpp
    LIBRARIES backplane_check
    DEPENDS cpu-baseline mock-plugin)
