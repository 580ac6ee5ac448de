#include "commands.hpp"

int main(int argc, char **argv) {
    return backplane::run_program(argc, argv);
}
