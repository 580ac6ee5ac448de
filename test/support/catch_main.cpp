// For a cross build, which has only the header of Catch2.
#define CATCH_CONFIG_MAIN
#include <catch2/catch.hpp>
