#include <cstdio>

#include "tiny_model.hpp"

int main(int argc, char **argv) {
    if (argc != 2) {
        std::fputs("Usage: write-tiny-model OUT.gguf\n", stderr);
        return 2;
    }
    backplane::test::write_gguf(backplane::test::tiny_model(), argv[1]);
}
